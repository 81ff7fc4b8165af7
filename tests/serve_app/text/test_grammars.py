"""Which texts the grammar of a request allows."""

import asyncio
import json
from pathlib import Path

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from contracts.errors import RequestError
from serve_app.api.openai.bodies import ChatBody, validated
from serve_app.text.answers.reader import call_reader
from serve_app.text.grammars.call_grammars import CallGrammars
from serve_app.text.grammars.compiler import Calling, GrammarCompiler
from serve_app.text.tool_calls.formats import FORMATS
from tests.support import models

DAYS = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
NAMED = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
NAMED["additionalProperties"] = False
CALL = '{"name": "book", "arguments": {"days": 3}}'
HERMES_CALL = f"<tool_call>\n{CALL}\n</tool_call>"
NATIVE_CALLS = [
    ("hermes", HERMES_CALL),
    ("hermes", f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>"),
    ("mistral", f"[TOOL_CALLS] [{CALL}, {CALL}]"),
    ("mistral", '[TOOL_CALLS]book[ARGS]{"days": 3}'),
    ("granite", f"<|tool_call|>[{CALL}, {CALL}]"),
    ("granite", f"<tool_call>[{CALL}]"),
    (
        "qwen3_coder",
        "<tool_call>\n<function=book>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    ),
    ("glm45", "<tool_call>book\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"),
    ("glm47", "<tool_call>book<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"),
    ("gemma4", "<|tool_call>call:book{days:3}<tool_call|>"),
    ("llama3_json", CALL.replace("arguments", "parameters")),
    ("llama3_json", "<|python_tag|>" + CALL.replace("arguments", "parameters")),
]


class Request:
    def __init__(self, form="hermes", marker_tokens=False, **fields):
        self._codec = codec = models.byte_tokenizer()
        if marker_tokens:
            codec.add_special_tokens(list(FORMATS[form].markers))
        self._tokenizer = LLTokenizer(codec.to_str(), codec.get_vocab_size(), [models.END])
        body = validated(ChatBody, {"messages": [{"role": "user"}]} | fields)
        calling = None
        if functions := body.callable_functions():
            grammars = CallGrammars(FORMATS[form], codec.token_to_id)
            restricted = len(functions) < len(body.tools)
            calling = Calling(functions, grammars, body.must_call, True, restricted)
        self.compiled = asyncio.run(GrammarCompiler(self._tokenizer).compile(body, calling))

    def allows(self, text):
        return self._takes(self._codec.encode(text).ids)

    def allows_by_letter(self, text):
        return self._takes([token for letter in text for token in self._codec.encode(letter).ids])

    def _takes(self, tokens):
        matcher = LLMatcher(self._tokenizer, self.compiled.grammar, log_level=0)
        for token in [*tokens, models.END]:
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return True


def tool(name, parameters=DAYS, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | more}


def refusal(**fields):
    with pytest.raises(RequestError) as caught:
        Request(**fields)
    return caught.value.message


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": DAYS}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": DAYS}}},
        {"response_format": {"type": "json_schema", "schema": DAYS}},
        {"response_format": {"type": "json_schema", "json_schema": DAYS}},
        {"response_format": {"type": "json_schema", "json_schema": {"parameters": DAYS}}},
        {"structured_outputs": {"json_schema": DAYS}},
        {"guided_json": {"name": "days", "schema": DAYS}},
        {"guided_json": {"type": "json_schema", "json_schema": {"schema": json.dumps(DAYS)}}},
    ],
)
def test_a_schema_in_the_wrong_place_is_enforced(fields):
    request = Request(**fields)
    assert request.allows('{"days": 3}') and not request.allows("{}")


@pytest.mark.parametrize(
    "form",
    [
        {"type": "text", "schema": DAYS},
        {"type": "json_schema", "json_schema": {"name": "days", "shema": DAYS}},
    ],
)
def test_or_else_it_is_refused(form):
    assert "response_format" in refusal(response_format=form)


@pytest.mark.parametrize(
    "given",
    [
        {"function": {"name": "book", "input_schema": DAYS}},
        {"function": {"name": "book"}, "parameters": DAYS},
    ],
)
def test_a_tools_schema_in_the_wrong_place_is_enforced(given):
    assert Request(tools=[given], tool_choice="required").allows(HERMES_CALL)


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


@pytest.mark.parametrize(
    ("schema", "keyword", "fits"),
    [
        (schema_of(set[int]), "uniqueItems", "[1]"),
        (schema_of(Path), "format", '"a/b"'),
        (schema_of(pydantic.UUID4), "format", '"a"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", "1.5"),
        ({"type": "object", "propertyNames": {"maxLength": 3}}, "propertyNames", "{}"),
        ({"type": "string", "pattern": r"^(?!\.)\w+$"}, "pattern", '"a"'),
        ({"type": "object", "patternProperties": {"^a": {}, "b": {}}}, "patternProperties", "{}"),
        ({"type": "object", "required": True}, "required", "{}"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 9}, "minimum", "-5"),
        ({"type": "number", "minimum": 0, "maximum": 3.4e38}, "maximum", "1.5"),
        ({"type": "number", "exclusiveMinimum": 1e-300}, "exclusiveMinimum", "1.5"),
        ({"type": "string", "pattern": r"^[^\s[]+$"}, "pattern", '"a"'),
        ({"type": "string", "pattern": "^{{.*}}$"}, "pattern", '"{{a}}"'),
        ({"type": "string", "pattern": r"^\é$"}, "pattern", '"é"'),
    ],
)
def test_what_cannot_be_enforced_is_named_and_refused_only_if_strict(schema, keyword, fits):
    parameters = {"properties": {"pattern": schema}, "required": ["pattern"]}
    request = Request(tools=[tool("book", parameters)], tool_choice="required")
    assert request.compiled.unenforced == [keyword]
    call = '<tool_call>{"name": "book", "arguments": {"pattern": %s}}</tool_call>'
    assert request.allows(call % fits) and not request.allows(call % "null")
    tools = [tool("other"), tool("book", parameters, strict=True)]
    message = refusal(tools=tools, tool_choice="required")
    assert "tools.book" in message and keyword in message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_json": {"type": "word"}}, "Invalid type: word"),
        ({"guided_json": {"type": "string", "pattern": "("}}, "unclosed group"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"tools": [tool("book", {"$ref": "#/no"})], "tool_choice": "required"}, "tools.book"),
    ],
)
def test_an_error_does_not_quote_the_internal_grammar(fields, words):
    message = refusal(**fields)
    assert words in message
    assert not any(sign in message for sign in ("start:", "%json", "x-guidance", "at 1("))


@pytest.mark.parametrize("marker_tokens", [False, True])
@pytest.mark.parametrize(("form", "call"), NATIVE_CALLS)
class TestCallsInTheModelsOwnForm:
    def test_they_may_replace_a_structured_answer(self, form, call, marker_tokens):
        answer = {"type": "json_schema", "json_schema": {"schema": NAMED}}
        request = Request(form, marker_tokens, tools=[tool("book")], response_format=answer)
        assert request.allows(call) and request.allows('{"name": "Ada"}')
        assert not any(map(request.allows, ["{}", "Hello", call.replace("book", "cook")]))
        content, calls = call_reader(FORMATS[form], {"book": DAYS}).feed(call, final=True)
        assert not content and calls[0]["function"] == {"name": "book", "arguments": '{"days": 3}'}

    def test_a_forced_call_is_one_of_them(self, form, call, marker_tokens):
        request = Request(form, marker_tokens, tools=[tool("book")], tool_choice="required")
        assert request.allows(call) and request.allows(f"\n\n{call}")
        assert not any(map(request.allows, ["", f"So: {call}", call.replace("book", "cook")]))

    def test_their_fixed_text_keeps_the_tokenizers_own_tokens(self, form, call, marker_tokens):
        for choice in ("auto", "required"):
            tools = [tool("book", strict=True)]
            request = Request(form, marker_tokens, tools=tools, tool_choice=choice)
            assert "no_forcing" not in request.compiled.grammar

    def test_a_strict_tool_is_enforced_within_free_text(self, form, call, marker_tokens):
        request = Request(form, marker_tokens, tools=[tool("book", strict=True)])
        assert all(map(request.allows, ["", "a < b\n[1]", '{"name": "Ada"}', call, f"So: {call}"]))
        assert not request.allows(call.replace("3", '"3"'))


def test_only_allowed_tools_can_be_called():
    def request(mode, name="book"):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return Request(tools=[tool("book"), tool("cook")], tool_choice=choice)

    for mode in ("auto", "required"):
        assert request(mode).allows(HERMES_CALL) and not request(mode, "cook").allows(HERMES_CALL)
        assert request(mode).allows("Hello") == (mode == "auto")
    with pytest.raises(RequestError, match="isn't in tools"):
        request("auto", "look")


def test_ordinary_tools_need_no_grammar():
    assert Request(tools=[tool("book")]).compiled.grammar is None


def test_whitespace_follows_the_pattern():
    request = Request(structured_outputs={"json": DAYS, "whitespace_pattern": r"\n"})
    assert request.allows('{\n"days":3\n}') and not request.allows('{"days": 3}')


@pytest.mark.parametrize(
    ("form", "fields", "text"),
    [
        ("hermes", {"guided_choice": ["a<tool_call>b"]}, "a<tool_call>b"),
        ("hermes", {"guided_regex": "<think>[a-z]</think>"}, "<think>a</think>"),
        ("hermes", {"guided_json": {"const": "</think>"}}, '"</think>"'),
        ("hermes", {"guided_grammar": 'root ::= "<think>" [a-z]'}, "<think>a"),
        ("mistral", {"guided_regex": r"\[TOOL_CALLS\]a"}, "[TOOL_CALLS]a"),
    ],
)
def test_fixed_text_may_spell_a_special_token(form, fields, text):
    request = Request(form, marker_tokens=True, **fields)
    assert request.allows_by_letter(text) and not request.allows_by_letter(text[:-1])


@pytest.mark.parametrize("forbidding", [{"allowed_token_ids": [5]}, {"bad_words": ["ab"]}])
def test_fixed_text_may_go_around_a_forbidden_token(monkeypatch, forbidding):
    codec = models.byte_tokenizer()
    codec.add_tokens(["ab"])
    monkeypatch.setattr(models, "byte_tokenizer", lambda: codec)
    assert not Request(guided_choice=["ab"]).allows_by_letter("ab")
    assert Request(guided_choice=["ab"], **forbidding).allows_by_letter("ab")


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "yes" | "no"',
        '?start: answer\r\nanswer: "yes" | "no"\r\n',
        '\N{BYTE ORDER MARK}root ::= "yes" | "no"\r\n',
        '\N{BYTE ORDER MARK}start: "yes" | "no"',
    ],
)
def test_a_grammar_is_in_lark_or_gbnf(grammar):
    request = Request(guided_grammar=grammar)
    assert request.allows("yes") and not request.allows("maybe")


def test_a_constraint_that_a_forced_call_sets_aside_is_named():
    forced = {"tools": [tool("book")], "tool_choice": "required"}
    request = Request(**forced, guided_choice=["a"])
    assert request.allows(HERMES_CALL) and request.compiled.unenforced == ["guided_choice"]
    assert not Request(**forced, response_format={"type": "json_object"}).compiled.unenforced


def test_a_misspelled_constraint_is_refused():
    assert "and not choices" in refusal(structured_outputs={"choices": ["a"]})
    idle = {"disable_any_whitespace": True, "json": None, "other": False}
    assert Request(structured_outputs=idle).compiled.grammar is None
