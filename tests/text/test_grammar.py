import json
import re

import jsonschema
import pytest

from jaxinfer.errors import RequestError
from jaxinfer.text.files import read_tokenizer
from jaxinfer.text.grammar import MAX_GRAMMAR_CHARS, GrammarCompiler
from tests.text.conversations import DATA
from tests.text.helpers import accepts, allowed_ids, byte_tokenizer, write_at_random

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 6},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", None, 3]}},
}
BYTES = byte_tokenizer()


def compile_grammar(kind, spec, tokenizer=BYTES):
    return GrammarCompiler(tokenizer, tokenizer.vocab_size + 40, tokenizer.eos_token_ids).compile(kind, spec)


@pytest.mark.parametrize("tokenizer", [BYTES, read_tokenizer(DATA / "sentencepiece")])
def test_any_allowed_tokens_give_json_that_validates(tokenizer):
    grammar = compile_grammar("json", SCHEMA, tokenizer)
    for seed in range(40):
        jsonschema.validate(json.loads(write_at_random(grammar, tokenizer, seed)), SCHEMA)


@pytest.mark.parametrize(
    ("kind", "spec", "pattern"),
    [
        ("regex", r"\d{2}/[a-c]+", r"[0-9]{2}/[a-c]+"),
        ("regex", "^a\nb$", "a\nb"),
        ("choice", ["yes", 'say "no"', "yes!", "😀"], 'yes!?|say "no"|😀'),
        ("choice", ["a\x7f\x00"], "a\x7f\x00"),
        ("grammar", 'root ::= "a" ("b" | "c")', "a[bc]"),
        ("grammar", 'start: "x" /[12]/', "x[12]"),
        ("grammar", '%llguidance {}\nstart: "x"', "x"),
        ("json", '{"type": "boolean"}', "true|false"),
    ],
)
def test_each_kind_of_constraint_is_followed(kind, spec, pattern):
    grammar = compile_grammar(kind, spec)
    assert all(re.fullmatch(pattern, write_at_random(grammar, BYTES, seed)) for seed in range(10))


def test_choice_that_begins_another_leaves_both_open():
    grammar = compile_grammar("choice", ["yes", "yes!"])
    assert accepts(grammar, BYTES, "yes") and accepts(grammar, BYTES, "yes!") and not accepts(grammar, BYTES, "ye")


def test_text_that_is_also_an_added_token_can_be_required():
    tokenizer = byte_tokenizer(added=["<think>"])
    assert write_at_random(compile_grammar("choice", ["a<think>b"], tokenizer), tokenizer, 0) == "a<think>b"


def test_rows_without_a_token_are_never_allowed():
    assert allowed_ids(compile_grammar("regex", "(?s:.*)")).max() < BYTES.vocab_size


@pytest.mark.parametrize(
    ("kind", "spec", "message"),
    [
        ("json", {"type": "nonsense"}, "nonsense"),
        ("json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json", {"type": "integer", "minimum": 3, "maximum": 2}, "(?i)unsatisfiable"),
        ("json", {"$ref": "other.json"}, "other.json"),
        ("json", {"oneOf": [{"minimum": 1}, {"minimum": 2}]}, "Use anyOf"),
        (
            "json",
            {"type": "string", "format": "path"},
            "followed: failed to compile JSON schema: Unknown format: path$",
        ),
        ("json", "{", "does not parse"),
        ("json", {"description": "x" * MAX_GRAMMAR_CHARS}, "the limit is"),
        ("regex", "(", "regex"),
        ("choice", [], "at least one"),
        ("grammar", "start: missing", "missing"),
    ],
)
def test_constraint_that_cannot_be_enforced_is_refused(kind, spec, message):
    with pytest.raises(RequestError, match=message):
        compile_grammar(kind, spec)


def optional_properties(count):
    return {"type": "object", "properties": {f"p{index}": {"type": "null"} for index in range(count)}}


def test_a_schema_of_a_thousand_optional_properties_works():
    assert accepts(compile_grammar("json", optional_properties(1000)), BYTES, '{"p1": null, "p999": null}')


def test_too_many_optional_properties_are_refused_with_a_remedy():
    grammar = compile_grammar("json", optional_properties(1400))
    with pytest.raises(RequestError, match="optional properties under 1,200"):
        write_at_random(grammar, BYTES, seed=0)


def test_a_lexer_that_counts_grows_by_known_steps_and_keeps_its_place():
    first = compile_grammar("json", {"type": "string", "maxLength": 3000})
    grammar = first.copy()
    for token_id in BYTES.encode('"' + "a" * 3000, add_special_tokens=False):
        assert token_id in allowed_ids(grammar)
        grammar.advance(token_id)
    assert BYTES.decode(allowed_ids(grammar).tolist()) == '"'
    assert first.grown_bytes >= 2 << 20
    del grammar
    assert first.grown_bytes == 0


def test_a_lexer_has_a_limit(monkeypatch):
    monkeypatch.setattr("jaxinfer.text.grammar._MOST_LEXER_STATES", 2048)
    grammar = compile_grammar("json", {"type": "string", "minLength": 3000})
    with pytest.raises(RequestError, match="counts too far"):
        write_at_random(grammar, BYTES, seed=0)


@pytest.mark.parametrize("schema", ['{"type": "number", "maximum": 1e999}', '{"const": NaN}', r'{"const": "\ud83d"}'])
def test_schema_whose_text_holds_what_json_cannot_is_the_requests_fault(schema):
    tokenizer = byte_tokenizer()
    with pytest.raises(RequestError, match="parse"):
        GrammarCompiler(tokenizer, tokenizer.vocab_size, tokenizer.eos_token_ids).compile("json", schema)
