"""Log-probabilities in the three shapes of the protocol: chat's, completion's, and vLLM's for prompts."""

from collections.abc import Sequence

from jaxinfer.engine.outputs import Logprob, TokenLogprobs
from jaxinfer.serve.wire import Json
from jaxinfer.text.incremental import Detokenizer
from jaxinfer.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, top: int, *, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._top = top
        self._as_ids = as_ids

    def for_chat(self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> Json:
        content = []
        for token_id, scores in zip(token_ids, logprobs, strict=True):
            top = [self._chat_entry(*item) for item in _by_rank(scores)[: self._top]]
            content.append(self._chat_entry(token_id, scores[token_id]) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def for_completion(
        self, token_ids: Sequence[int], logprobs: Sequence[TokenLogprobs | None], offsets: Sequence[int]
    ) -> Json:
        pairs = list(zip(token_ids, logprobs, strict=True))
        return {
            "tokens": [self._name(token_id) for token_id in token_ids],
            "token_logprobs": [_finite(scores[token_id]) if scores else None for token_id, scores in pairs],
            "top_logprobs": [self._top_by_name(token_id, scores) if scores else None for token_id, scores in pairs],
            "text_offset": list(offsets),
        }

    def for_prompt(self, logprobs: Sequence[TokenLogprobs | None]) -> list[Json | None]:
        return [
            {
                str(token_id): {"logprob": _finite(score), "rank": score.rank, "decoded_token": self._name(token_id)}
                for token_id, score in scores.items()
            }
            if scores
            else None
            for scores in logprobs
        ]

    def _chat_entry(self, token_id: int, score: Logprob) -> Json:
        spelled = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": _finite(score), "bytes": spelled}

    def _top_by_name(self, chosen: int, scores: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens, and the chosen one even if it is not among them."""
        named: dict[str, float] = {}
        for token_id, score in [*_by_rank(scores)[: self._top], (chosen, scores[chosen])]:
            named.setdefault(self._name(token_id), _finite(score))
        return named

    def _name(self, token_id: int) -> str:
        spelled = self._tokenizer.token_bytes(token_id)
        if self._as_ids or not spelled:
            return f"token_id:{token_id}"
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


class TextOffsets:
    """Where each token of a choice starts, in characters from the start of the choice's text."""

    def __init__(self, detokenizer: Detokenizer, start: int = 0) -> None:
        self._detokenizer = detokenizer
        self._position = start

    def advance(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._position)
            self._position += len(self._detokenizer.push(token_id))
        return offsets


def _by_rank(scores: TokenLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(scores.items(), key=lambda item: item[1].rank)


def _finite(score: Logprob) -> float:
    return score.logprob if score.logprob > _IMPOSSIBLE else _IMPOSSIBLE
