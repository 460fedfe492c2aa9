"""Finds snapshots in the Hugging Face cache, without the network and without importing huggingface_hub."""

import os
import re
from pathlib import Path

from jaxinfer.errors import UsageError

DEFAULT_REVISION = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")


def cache_root(download_dir: str | None) -> Path:
    """By the same variables, in the same order, as huggingface_hub."""
    home = os.getenv("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    root = download_dir or os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(root)))


def repository_folder(root: Path, repository: str) -> Path:
    return root / ("models--" + repository.replace("/", "--"))


def is_repository_folder(path: Path) -> bool:
    return os.path.isdir(path / "snapshots")


def reference_file(folder: Path, revision: str | None) -> Path:
    """Holds the commit that a branch or a tag stood for when it was last fetched."""
    revision = revision or DEFAULT_REVISION
    if any(part in ("", ".", "..") for part in revision.split("/")) or "\0" in revision:
        raise UsageError(f"--revision takes a branch, a tag or a commit, not {revision[:80]!r}.")
    return folder / "refs" / revision


def find_snapshot(folder: Path, revision: str | None) -> Path | None:
    try:
        commit = reference_file(folder, revision).read_text(errors="replace").strip()
    except OSError:
        commit = revision or ""
    matches = [path for path in list_snapshots(folder) if len(commit) >= 7 and path.name.startswith(commit)]
    return matches[0] if len(matches) == 1 else None


def list_snapshots(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in (folder / "snapshots").iterdir() if path.is_dir())
    except OSError:
        return []
