import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.text.files import read_tokenizer
from jaxinfer.text.incremental import Detokenizer, StopStrings
from tests.text.conversations import DATA
from tests.text.helpers import byte_tokenizer


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), read_tokenizer(DATA / "sentencepiece")])
def test_characters_that_span_tokens_come_out_whole(tokenizer):
    text = "the 😀 日本語 é"
    detokenizer = Detokenizer(tokenizer)
    pieces = list(map(detokenizer.push, tokenizer.encode(text)))
    assert "".join(pieces) == text
    assert "😀" in pieces


def test_first_space_of_a_continuation_is_kept():
    tokenizer = read_tokenizer(DATA / "sentencepiece")
    *prompt, world = tokenizer.encode("Hello world")
    assert Detokenizer(tokenizer, prompt).push(world) == " world"
    assert Detokenizer(tokenizer, [tokenizer.bos_token_id]).push(world) == "world"


def test_held_text_is_released_when_the_match_fails():
    stops = StopStrings(["END"])
    assert [stops.push(piece) for piece in ("a E", "N", "ough E")] == ["a ", "", "ENough "]
    assert (stops.matched, stops.flush()) == (None, "E")


def test_stop_string_can_be_kept_or_passed_over():
    stops = StopStrings(["."], include_stop=True)
    assert (stops.push("a.", may_stop=False), stops.push("b.c"), stops.matched) == ("a.", "b.", ".")


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_ends_at_the_first_stop_to_be_completed_however_it_is_cut(pieces, strings):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if ended := [stop for stop in strings if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ended))]
            break
    stops = StopStrings(strings)
    assert "".join(map(stops.push, pieces)) + stops.flush() == expected


def test_stop_strings_that_nearly_match_try_each_start_once():
    tries = []

    class Counted(str):
        def startswith(self, text):
            tries.append(text)
            return super().startswith(text)

    stops = StopStrings([Counted("a" * 500 + "b"), Counted("ab" + "a" * 500)])
    assert "".join(stops.push("a") for _ in range(2000)) == "a" * 1500
    assert len(tries) <= 2 * 2 * 2000
