"""How each byte-level BPE vocabulary cuts text into words. A GGUF gives only a name for this."""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words_first: bool = False
    """A word that is a token stays one, even if the merges would not build it."""
    composes_accents: bool = False
    adds_bos: bool = False
    """For files that do not say."""


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words_first=True, adds_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4 glm5": PreTokenizer((_words(_THREE_DIGITS),), whole_words_first=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), composes_accents=True),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), composes_accents=True),
    "stablelm2 megrez": PreTokenizer((_words(_DIGIT),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words_first=True, adds_bos=True),
    "gpt-4o": PreTokenizer((_cased_words(_THREE_DIGITS, ending=_CONTRACTION + "?"),)),
    "inkling2": PreTokenizer((_cased_words(_THREE_DIGITS, ending=_CONTRACTION + "?"),), whole_words_first=True),
    "command-r": PreTokenizer((_DIGIT, _GPT2), composes_accents=True),
    "smollm starcoder refact codeshell minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "gpt-2 phi-2 mpt olmo mellum trillion a.x-4.0": PreTokenizer((_GPT2,)),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            # Letters that have a case. The vocabulary's own pattern lists them, as of an older Unicode.
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            _DIGIT,
        )
    ),
    "deepseek-v3": PreTokenizer(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
"""By `tokenizer.ggml.pre`."""
