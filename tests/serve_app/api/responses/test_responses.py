"""Responses through the official client, for answers that a script dictates."""

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from contracts.errors import RequestError
from tests.support.scripted import SILENCE, call, events_of

PATH = "/v1/responses"
ASKED = {"model": "tiny", "input": "Hello"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
PATCH = {"type": "custom", "name": "patch"}
MAPS = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [WEATHER]}
ANSWER = f"<think>Hm.</think>Wait.\n{call('weather', city='Oslo')}"
EVERY_KIND = ANSWER + call("patch", input='a "b"\n') + call("maps__weather", city="Rome")
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


def streamed(server, *script, **changes):
    server.will_say(*script)
    return events_of(server.http.post(PATH, json=ASKED | {"stream": True} | changes))


@pytest.mark.parametrize("tokens_at_once", [1, 9, 1000])
def test_every_kind_of_item_whole_and_streamed(scripted, tokens_at_once):
    scripted.engine.tokens_at_once, scripted.engine.cached_tokens = tokens_at_once, 16
    scripted.will_say(EVERY_KIND)
    scripted.will_say(EVERY_KIND)
    whole = scripted.openai.responses.create(**ASKED, tools=[WEATHER, PATCH, MAPS])
    with scripted.openai.responses.stream(**ASKED, tools=[WEATHER, PATCH, MAPS]) as stream:
        done = [event.item for event in stream if event.type == "response.output_item.done"]
        built = stream.get_final_response()
    assert [item.id for item in done] == [item.id for item in built.output]
    for response in whole, built:
        thought, _, plain, custom, nested = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Wait.")
        assert (plain.name, plain.arguments) == ("weather", '{"city": "Oslo"}')
        assert (custom.type, custom.input) == ("custom_tool_call", 'a "b"\n')
        assert (nested.namespace, nested.name) == ("maps", "weather")
        assert response.status == "completed"
        assert response.usage.input_tokens == len(scripted.submission.prompt)
        assert response.usage.input_tokens_details.cached_tokens == 16
        assert response.usage.output_tokens_details.reasoning_tokens == 3


def test_events_are_in_order_and_fit_the_official_types(scripted):
    scripted.engine.tokens_at_once = 1000
    script = [SILENCE, SILENCE, ANSWER + call("patch", input="a")]
    events = streamed(scripted, *script, tools=[WEATHER, PATCH])
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    expected = """created in_progress in_progress
        output_item.added reasoning_text.delta reasoning_text.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done
        output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done
        output_item.done
        output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done
        completed"""
    assert [event["type"].removeprefix("response.") for event in events] == expected.split()


def test_a_cut_answer_is_incomplete(scripted):
    response = streamed(scripted, ANSWER, tools=[WEATHER], max_output_tokens=65)[-1]["response"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed"] * 2 + ["incomplete"]


def test_a_failure_does_not_finish_half_a_call(scripted):
    half = call("weather", city="Oslo").partition("lo")[0]
    events = streamed(scripted, half, SILENCE, RequestError("It shut down.", 503), tools=[WEATHER])
    assert "response.output_item.done" not in [event["type"] for event in events]
    assert events[-1]["type"] == "response.failed"
    assert events[-1]["response"]["error"] == {"code": "server_error", "message": "It shut down."}


def test_tools_that_an_item_added_stay_for_later_turns(scripted):
    create, hello = scripted.openai.responses.create, {"role": "user", "content": "Hello"}
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH, MAPS]}
    response = create(model="tiny", input=[added, hello])
    for items in [hello], [added, hello]:
        before = scripted.prompt
        response = create(model="tiny", input=items, previous_response_id=response.id)
        assert scripted.prompt.startswith(before) and before.count("maps__weather") == 1


def test_a_prewarm_is_named_as_not_obeyed(scripted):
    response = scripted.http.post(PATH, json=ASKED | {"prompt_cache_options": {"prewarm": True}})
    assert response.headers["x-stillup-unenforced"] == "prewarm"


def test_a_history_that_is_sent_back_or_stored_makes_the_same_prompt(scripted):
    create, shared = scripted.openai.responses.create, {"model": "tiny", "tools": [PATCH, MAPS]}
    scripted.will_say(EVERY_KIND)
    first = create(**shared, input="Hello", instructions="Old")
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Rain"}
    second = create(**shared, input=[result], previous_response_id=first.id, instructions="New")
    create(**shared, input="Thanks", previous_response_id=second.id, instructions="New")
    stored = scripted.prompt
    items = [{"role": "user", "content": "Hello"}, *first.output, result, *second.output]
    create(**shared, input=[*items, {"role": "user", "content": "Thanks"}], instructions="New")
    assert scripted.prompt == stored
    assert stored.endswith(
        "<s>system\nNew</s><s>user\nHello</s>"
        "<s>assistant\nWait.weather in Oslopatch in maps__weather in Rome</s><s>tool\nRain</s>"
        "<s>assistant\nHello.</s><s>user\nThanks</s><s>assistant\n"
    )


def test_a_response_is_kept_unless_it_asks_not_to_be_or_is_deleted(scripted):
    responses = scripted.openai.responses
    kept, unkept = responses.create(**ASKED), responses.create(**ASKED, store=False)
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for response in kept, unkept:
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(response.id)


def test_settings_reach_the_sampler(scripted):
    form = {"type": "json_schema", "name": "place", "schema": CITY, "strict": True}
    options = {"temperature": 0.5, "reasoning": {"effort": "low"}, "text": {"format": form}}
    scripted.openai.responses.create(**ASKED, **options)
    sampling = scripted.submission.sampling
    assert (sampling.temperature, sampling.thought_budget.tokens) == (0.5, 1024)
    assert "city" in sampling.grammar.text

    choice = {"type": "custom", "name": "patch"}
    scripted.openai.responses.create(**ASKED, tools=[WEATHER, PATCH], tool_choice=choice)
    grammar = scripted.submission.sampling.grammar.text
    assert "patch" in grammar and "weather" not in grammar


def test_what_an_agent_can_do_without_is_left_out_and_named(scripted):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    body = {"input": [{"type": "function_call_output", "call_id": "a", "output": [IMAGE]}]}
    body |= {"tools": [{"type": "web_search"}, PATCH | {"format": grammar}]}
    response = scripted.http.post(PATH, json=body | {"text": {"verbosity": "low"}})
    named = "custom_tool_grammars, hosted_tools, media_in_tool_results, verbosity"
    assert response.headers["x-stillup-unenforced"] == named


def test_ways_to_reason_that_are_not_obeyed_are_named(scripted):
    def named(**reasoning):
        response = scripted.http.post(PATH, json=ASKED | {"reasoning": reasoning})
        return response.raise_for_status().headers.get("x-stillup-unenforced")

    assert named(context="all_turns", mode="pro") == "reasoning_context, reasoning_mode"
    assert named(context="auto", mode="standard") is None


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"input": []}, 400, "input"),
        ({"input": "x" * 5000}, 400, "input"),
        ({"input": "forbidden"}, 400, "input"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, 400, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, 400, "input"),
        ({"input": [{"type": ["message"]}]}, 400, "input"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, 400, "tools"),
        ({"tools": [MAPS, WEATHER | {"name": "maps__weather"}]}, 400, "tools"),
        ({"tool_choice": {"type": "web_search"}}, 400, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 5}}}}, 400, "text"),
        ({"max_output_tokens": 0}, 400, "max_output_tokens"),
        ({"top_p": 2}, 400, "top_p"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"conversation": "a"}, 400, "conversation"),
        ({"previous_input_messages": [{"role": "user"}]}, 400, "previous_input_messages"),
        ({"background": True, "store": False}, 400, "store"),
        ({"metadata": nested(300)}, 400, None),
        ({"model": "other", "background": True}, 404, "model"),
        ({"previous_response_id": "resp_0"}, 404, "previous_response_id"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_field(scripted, changes, status, param):
    response = scripted.http.post(PATH, json=ASKED | {"stream": True} | changes)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
