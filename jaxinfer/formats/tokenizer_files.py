"""Finds and reads the tokenizer among a folder's files."""

from fnmatch import fnmatchcase

from jaxinfer.errors import NoTokenizerError
from jaxinfer.formats.files import Folder, ModelFile, fetch_files
from jaxinfer.text.files import SETTINGS_FILES, VOCABULARY_FILES, read_tokenizer
from jaxinfer.text.tokenizer import Tokenizer


def tokenizer_files(folder: Folder) -> list[ModelFile]:
    """The vocabulary comes last, so that a download that has it has the rest. Empty if there is no vocabulary."""
    vocabulary = next((folder.files[name] for name in VOCABULARY_FILES if name in folder.files), None)
    if vocabulary is None:
        return []
    return [*folder.matching(lambda name: any(fnmatchcase(name, wanted) for wanted in SETTINGS_FILES)), vocabulary]


def load_folder_tokenizer(folder: Folder) -> Tokenizer:
    if not (files := tokenizer_files(folder)):
        raise NoTokenizerError(
            f"{folder.name} has neither {' nor '.join(VOCABULARY_FILES)}. Name a model that has one with --tokenizer."
        )
    fetch_files(files)
    return read_tokenizer(folder.path)
