"""Grammars and thinking budgets, in each family's own format."""

import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from contracts.errors import RequestError
from tests.serve_app.text.answers.families import tool
from tests.support import models


class Stop(pydantic.BaseModel, extra="forbid"):
    city: str = pydantic.Field(max_length=4)
    then: "Stop | None" = None


class Trip(pydantic.BaseModel, extra="forbid"):
    days: int = pydantic.Field(ge=1, le=9)
    note: str | None = None
    text: str = pydantic.Field(min_length=1)
    to: Literal["north", "12"]
    via: list[Stop] = pydantic.Field([], max_length=2)


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TRIP = {"days": 3, "text": 'a\n"<b>"', "to": "12", "via": [{"city": "Oslo", "then": None}]}
CODE = {"type": "string", "pattern": "^[0-9]{2}$"}
SCHEMAS = {
    "book": Trip.model_json_schema(),
    "book_now": {"type": "object", "properties": {}, "additionalProperties": False},
    # Some of these values have no form but JSON, and the last two functions have none as a whole.
    "values": object_of(
        code=CODE,
        either={"type": ["string", "integer"], "minimum": 5, "maxLength": 2},
        maybe={"type": ["string", "null"], "enum": ["a", None]},
        anything={},
        pair={"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
    ),
    "counts": object_of(a={"const": "x"}) | {"additionalProperties": {"type": "integer"}},
    "one": {"anyOf": [object_of(a=CODE), object_of(b={"type": "null"})]},
    "spaced": object_of(**{"a b": CODE}),
}
TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
DAYS = {"type": "json_schema", "json_schema": {"schema": object_of(days={"type": "integer"})}}


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_call_in_the_models_own_format_is_allowed_only_if_it_fits(model, choice):
    asked, write = model.ask(tools=TOOLS, tool_choice=choice), model.family.write
    assert asked.allows(write("Hm.", "", [("book", TRIP)]))
    assert asked.allows(write("Hm.", "", [("book_now", {})]))
    assert asked.allows(write("Hm.", "So.", [("book_now", {})])) == (choice == "auto")
    assert asked.allows(write("Hm.", "So.", [])) == (choice == "auto")
    without_days = {key: TRIP[key] for key in TRIP if key != "days"}
    for wrong in (TRIP | {"to": "west"}, TRIP | {"days": 10}, without_days):
        assert not asked.allows(write("Hm.", "", [("book", wrong)]))
    assert not asked.allows(write("Hm.", "", [("cook", {})]))


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("name", ["qwen3.5", "gemma-4", "kimi-k2"])
def test_a_call_in_a_thought_ends_it_and_must_fit(model_of, name, choice):
    model = model_of(name)
    asked = model.ask(tools=TOOLS, tool_choice=choice, thinking_token_budget=9)

    def unclosed(arguments):
        answer = model.family.write("Hm.", "", [("book", arguments)])
        return re.sub(re.escape(model.text.thought_format.closer) + r"\s*", "", answer)

    assert asked.allows(unclosed(TRIP))
    assert asked.read_parsed([unclosed(TRIP)]) == ("Hm.", "", [("book", TRIP)])
    assert not asked.allows(unclosed(TRIP | {"days": 10}))
    assert asked.plan.budget.call_opener in model.text.encode(unclosed(TRIP), False)


def test_a_named_function_is_called_once(model):
    answer = model.family.write("Hm.", "", [("book_now", {})] * 2)
    assert not model.ask(tools=TOOLS, tool_choice=TOOLS[1]).allows(answer)
    stops_at_call = "<|call|>" in model.markers
    assert model.ask(tools=TOOLS, tool_choice="required").allows(answer) != stops_at_call


def random_answer(asked, seed):
    """Any tokens that the grammar allows, with a liking for those that bring things to an end."""
    rng, text = random.Random(seed), asked.model.text
    follower, allowed = asked.follow()
    ends = ["</think>", "\n</parameter>", *'"}],:>', *asked.model.markers]
    ends = [[models.END], *(text.encode(end, False) for end in ends)]
    tokens, planned = [], []
    while not tokens or tokens[-1] not in text.end_tokens:
        assert len(tokens) < 5000
        options = allowed()
        if not planned or planned[0] not in options:
            planned = list(rng.choice([end for end in ends if end[0] in options] or [[]]))
            if not planned or rng.random() < 0.6:
                planned = [rng.choice(options)]
        tokens.append(planned.pop(0))
        follower.take(tokens[-1])
    return asked.chunks_of(tokens[:-1])


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_forced_call_may_be_it_is_read_as_one_that_fits(model, name):
    asked = model.ask(tools=TOOLS, tool_choice=tool(name))
    for seed in range(3):
        _, content, [(called, arguments)] = asked.read_parsed(random_answer(asked, seed))
        assert (content, called) == ("", name)
        jsonschema.validate(arguments, SCHEMAS[name])


def test_a_response_format_holds_after_a_thought(model):
    write = model.family.write
    for tools in ([], TOOLS[1:2]):
        asked = model.ask(response_format=DAYS, tools=tools)
        answer = write("Hm.", '{"days": 3}', []).replace("</think>\n\n", "</think>")
        assert asked.allows(answer) and asked.read([answer]) == ("Hm.", '{"days": 3}', [])
        assert not asked.allows(answer.replace("3", "null"))
        assert asked.allows(write("Hm.", "", [("book_now", {})])) == bool(tools)


def continuing(start):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": start}]
    return {"messages": messages, "continue_final_message": True}


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
@pytest.mark.parametrize("start", ["{", '{"days":', '{"a": "}\\"}', "Here:\n```json\n[{}, "])
def test_a_schema_cannot_go_on_with_json_that_a_message_has_begun(model_of, name, start):
    model = model_of(name)
    for fields in ({"response_format": DAYS}, {"structured_outputs": {"json_object": True}}):
        with pytest.raises(RequestError, match="unfinished JSON"):
            model.ask(**fields, **continuing(start))
    assert model.ask(guided_regex=r" \d\}", **continuing(start)).allows(" 3}")


@pytest.mark.parametrize("start", ["", "As in [1]:\n```json\n", "<think>{</think>", "<think>{"])
def test_a_schema_can_follow_any_other_start_of_a_message(model_of, start):
    asked = model_of("qwen3").ask(response_format=DAYS, **continuing(start))
    assert asked.allows(("</think>" if start.endswith("{") else "") + '{"days": 3}')


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.7", "gemma-4"])
def test_what_cannot_be_enforced_or_written_is_named(model_of, name):
    model, unique = model_of(name), object_of(a={"type": "array", "uniqueItems": True})
    asked = model.ask(tools=[tool("book", unique)], tool_choice="required")
    assert asked.plan.unenforced == ["uniqueItems"]
    for bad, words in [
        (tool("book", unique, strict=True), "uniqueItems"),
        (tool("book", object_of(a={"type": "word"})), "Invalid type"),
        (tool("book", object_of(a={"$ref": "#/$defs/no"})), "tools.book"),
        (tool("book", {"properties": {"a": 5}, "required": [[]]}), "tools.book"),
        (tool("a book"), "name with spaces"),
    ]:
        with pytest.raises(RequestError, match=words):
            model.ask(tools=[bad], tool_choice="required")


@pytest.mark.parametrize(
    ("name", "markers"), [("gemma-4", "<|channel> <channel|>"), ("mistral", "[THINK] [/THINK]")]
)
def test_a_budget_counts_between_the_familys_own_markers(model_of, name, markers):
    model = model_of(name)
    opener, closer = map(model.text.codec.token_to_id, markers.split())
    assert model.ask(thinking_token_budget=5).plan.budget == (5, opener, closer, False, None)


def test_gemma_does_not_think_once_its_template_has_closed_the_thought(model_of):
    asked = model_of("gemma-4").ask(guided_choice=["yes"], reasoning_effort="none")
    assert asked.allows("yes") and not asked.allows("<|channel>thought\n<channel|>yes")


@pytest.mark.parametrize(
    ("fields", "content", "calls"),
    [
        ({}, "So.", []),
        ({"tools": [tool("time")]}, "So.", [("time", {"any": 1})]),
        ({"tools": TOOLS[1:2], "tool_choice": "required"}, "", [("book_now", {})]),
        ({"guided_regex": "S.+"}, "So.", []),
        ({"guided_grammar": 'root ::= "So."'}, "So.", []),
    ],
)
def test_harmony_keeps_one_thought_to_its_budget(model_of, fields, content, calls):
    model = model_of("gpt-oss")
    asked, write = model.ask(thinking_token_budget=3, **fields), model.family.write
    assert all(asked.allows(write(thought, content, calls)) for thought in ("", "a", "abc"))
    assert not asked.allows(write("abcd", content, calls))
    another = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    assert not asked.allows(another + write("a", content, calls))
    unthinking = model.ask(reasoning_effort="none", **fields)
    assert unthinking.allows(write("", content, calls))
    assert not unthinking.allows(write("a", content, calls))


def test_harmony_ends_a_thought_at_its_budget_even_within_a_character(model_of):
    text = model_of("gpt-oss").text
    follower, allowed = model_of("gpt-oss").ask(thinking_token_budget=2).follow()
    for token in text.encode("<|channel|>analysis<|message|>a🙂", False)[:-3]:
        follower.take(token)
    assert allowed() == [text.codec.token_to_id("<|end|>")]


def test_harmony_refuses_what_its_prompt_leaves_no_room_for(model_of):
    model = model_of("gpt-oss")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}]
    continued = {"messages": messages, "continue_final_message": True}
    assert model.ask(guided_choice=[" so"], **continued).allows(" so")
    with pytest.raises(RequestError, match="continue_final_message"):
        model.ask(tools=TOOLS, **continued)
    with pytest.raises(RequestError, match="add_generation_prompt"):
        model.ask(response_format=DAYS, add_generation_prompt=False)


def test_a_choice_in_harmony_may_spell_a_marker(model_of):
    model = model_of("gpt-oss")
    follower, allowed = model.ask(guided_choice=["a<|end|>"]).follow()
    pieces = ["<|channel|>final<|message|>", *"a<|end|>"]
    for token in [token for piece in pieces for token in model.text.encode(piece, False)]:
        assert token in allowed()
        follower.take(token)
    assert models.END in allowed()
