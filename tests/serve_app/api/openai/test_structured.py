"""Grammars, tool calls and thoughts, from a random model that would write none of them unasked."""

import json
import re
from typing import Literal

import pydantic
import pytest

from tests.support import models

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=5)


class Trip(pydantic.BaseModel, extra="forbid"):
    to: Literal["north", "south"]
    days: int = pydantic.Field(ge=1, le=9)
    via: list[Literal["sea", "air"]] = pydantic.Field(max_length=2)


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


NESTED = {"properties": {"trip": {"$ref": "#/$defs/Trip"}}, "required": ["trip"]}
NESTED |= {"$defs": {"Trip": Trip.model_json_schema()}, "additionalProperties": False}
TOOLS = [tool("book", NESTED), tool("time")]


def chat(server, extra=None, **options):
    """The whole answer, once the streamed one has been seen to join to it."""
    options = {"model": "tiny", "messages": HELLO, "seed": 3, "max_tokens": 400} | options
    [whole] = server.openai.chat.completions.create(extra_body=extra, **options).choices
    with server.openai.chat.completions.stream(extra_body=extra, **options) as stream:
        [joined] = stream.until_done().current_completion_snapshot.choices

    def essence(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        thought = getattr(message, "reasoning", None)
        return message.content or "", thought, calls, choice.finish_reason

    assert essence(joined) == essence(whole)
    return whole


def test_the_client_parses_a_model(server):
    reply = server.openai.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Trip, seed=0
    )
    assert isinstance(reply.choices[0].message.parsed, Trip)


@pytest.mark.parametrize("eagerness_to_end", [-100, 100])
def test_no_thought_spoils_the_answer_after_it(server, eagerness_to_end):
    """Random thoughts often close in the middle of a character."""
    bias = {models.END_THINK: 4, models.END: eagerness_to_end}
    options = {"n": 16, "seed": 0, "logit_bias": bias, "response_format": Trip}
    options["extra_body"] = {"chat_template_kwargs": {"opening": "<think>"}}
    reply = server.openai.chat.completions.parse(model="tiny", messages=HELLO, **options)
    assert all(isinstance(choice.message.parsed, Trip) for choice in reply.choices)
    assert any(getattr(c.message, "reasoning", "").endswith("\ufffd") for c in reply.choices)


@pytest.mark.parametrize(
    ("extra", "holds"),
    [
        ({"guided_json": json.dumps(Trip.model_json_schema())}, Trip.model_validate_json),
        ({"structured_outputs": {"json": Trip.model_json_schema()}}, Trip.model_validate_json),
        (
            {"structured_outputs": {"regex": r"\d{3}-é"}},
            lambda text: re.fullmatch(r"\d{3}-é", text),
        ),
        ({"guided_choice": ["yes", 'n"o😀'], "min_tokens": 20}, ["yes", 'n"o😀'].__contains__),
        ({"guided_grammar": 'root ::= "a" | "b"', "ignore_eos": True}, ["a", "b"].__contains__),
    ],
)
def test_an_answer_keeps_to_its_grammar(server, extra, holds):
    choice = chat(server, extra)
    assert holds(choice.message.content) and choice.finish_reason == "stop"


def test_any_json_object(server):
    closers = server.http.post("/tokenize", json={"prompt": '"}'}).json()["tokens"]
    bias = dict(zip(closers, (20, 30), strict=True)) | {models.THINK: -100}
    choice = chat(server, response_format={"type": "json_object"}, logit_bias=bias)
    assert isinstance(json.loads(choice.message.content), dict)


def test_a_named_tool_is_called(server):
    choice = chat(
        server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "book"}}
    )
    [call] = choice.message.tool_calls
    assert Trip(**json.loads(call.function.arguments)["trip"]) and call.function.name == "book"
    assert choice.finish_reason == "tool_calls" and choice.message.content is None


def test_some_tool_is_required(server):
    names, options = set(), {"temperature": 9, "logit_bias": {models.THINK: -100}}
    for seed in range(4):
        calls = chat(server, tools=TOOLS, tool_choice="required", seed=seed, **options)
        names |= {call.function.name for call in calls.message.tool_calls}
    assert names == {"book", "time"}


def test_a_thought_and_a_call_that_the_model_writes_itself(server):
    text = 'Hm.<tool_call>\n{"name": "time", "arguments": {"zone": 1}}\n</tool_call>'
    extra = {"guided_choice": [text], "chat_template_kwargs": {"opening": "<think>"}}
    bias = {models.END_THINK: 3, models.END: -100, models.THINK: -100}
    message = chat(server, extra, tools=TOOLS, logit_bias=bias).message
    assert message.reasoning and message.reasoning == message.reasoning_content
    assert message.content == "Hm." and message.tool_calls[0].function.arguments == '{"zone": 1}'
    assert (
        chat(server, extra, tools=TOOLS, tool_choice="none", logit_bias=bias).message.content
        == text
    )


def test_a_model_may_think_before_its_grammar_unless_told_not_to(server):
    bias = {models.THINK: 30, models.END_THINK: 27, models.END: -100}
    extra = {"guided_choice": ["yes"], "return_token_ids": True}
    choice = chat(server, extra, logit_bias=bias)
    assert choice.token_ids[0] == models.THINK and choice.message.content == "yes"
    extra["chat_template_kwargs"] = {"opening": "<think></think>"}
    assert models.THINK not in chat(server, extra, logit_bias=bias).token_ids


def test_earlier_calls_reach_the_template(server):
    call = {
        "id": "1",
        "function": {"name": "time", "arguments": Place(city="Oslo").model_dump_json()},
    }
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "noon"})
    tokens = server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()
    prompt = server.http.post("/detokenize", json=tokens).json()["prompt"]
    assert "tool book" in prompt and "time in Oslo</s><s>tool\nnoon" in prompt


def test_a_thought_ends_at_its_budget_and_may_be_left_out(server):
    bias = {models.THINK: -100, models.END_THINK: -100}
    extra = {"guided_choice": ["yes"], "chat_template_kwargs": {"opening": "<think>"}}
    extra |= {"return_token_ids": True}
    choice = chat(server, extra, reasoning_effort="none", logit_bias=bias)
    assert choice.token_ids[0] == models.END_THINK and choice.message.content == "yes"
    extra |= {"thinking_token_budget": 5, "include_reasoning": False}
    choice = chat(server, extra, logit_bias=bias)
    assert choice.token_ids[5] == models.END_THINK and not hasattr(choice.message, "reasoning")


@pytest.mark.parametrize(("first", "finish"), [("<", "tool_calls"), ("{", "stop")])
def test_tools_can_be_called_beside_a_response_format(server, first, finish):
    [token] = server.http.post("/tokenize", json={"prompt": first}).json()["tokens"]
    form = {"type": "json_object", "schema": Trip.model_json_schema()}
    bias = {token: 100, models.THINK: -100}
    options = {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": bias}
    choice = chat(server, response_format=form, **options)
    assert choice.finish_reason == finish
    assert choice.message.tool_calls or Trip.model_validate_json(choice.message.content)


@pytest.mark.parametrize("stream", [False, True])
def test_a_header_names_what_is_not_enforced(server, stream):
    schema = {"type": "array", "uniqueItems": True, "items": {"format": "path"}}
    reply = server.chat(guided_json=schema, max_tokens=3, stream=stream)
    assert reply.headers["x-stillup-unenforced"] == "format, uniqueItems"


def test_the_older_function_call(server):
    options = {"functions": [{"name": "time"}], "function_call": {"name": "time"}}
    [choice] = server.chat(logit_bias={models.THINK: -100}, **options).json()["choices"]
    assert choice["message"]["function_call"] == {"name": "time", "arguments": "{}"}
    assert choice["finish_reason"] == "function_call"


def test_a_conversation_goes_on_after_a_cut_call_and_a_cut_emoji(server):
    options = {"tools": TOOLS, "logit_bias": {models.THINK: -100}, "max_tokens": 50}
    [choice] = server.chat(tool_choice=TOOLS[0], **options).json()["choices"]
    assert choice["finish_reason"] == "length" and choice["message"]["tool_calls"]
    messages = [*HELLO, choice["message"], {"role": "user", "content": "Go on \ud83d"}]
    body = json.dumps({"messages": messages} | options)
    assert server.http.post("/v1/chat/completions", content=body).status_code == 200
