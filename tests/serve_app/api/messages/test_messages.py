"""Messages through the official client, for answers that a script dictates."""

import anthropic
import pytest

from contracts.errors import RequestError
from serve_app.api.messages.bodies import neutral_request
from serve_app.text.conversation import MAX_PARTS
from tests.support import models
from tests.support.scripted import SILENCE, call, events_of, scripted_server

PATH = "/v1/messages"
HELLO = {"role": "user", "content": "Hello"}
ASKED = {"model": "tiny", "max_tokens": 500, "messages": [HELLO]}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Looks it up.", "input_schema": CITY}
ANSWER = f"<think>Hm.</think>Wait.\n{call('weather', city='Oslo')}{call('weather', city='Rome')}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def text(words):
    return {"type": "text", "text": words}


def both_ways(server, script, **changes):
    """The whole message, once it is known to equal what the client builds from the stream."""
    server.will_say(script)
    server.will_say(script)
    whole = server.anthropic.messages.create(**ASKED | changes)
    with server.anthropic.messages.stream(**ASKED | changes) as stream:
        built = stream.get_final_message()
    unlike = {"id": True, "content": {"__all__": {"id"}}}
    dumps = [
        m.model_dump(exclude=unlike, exclude_none=True, warnings=False) for m in (whole, built)
    ]
    assert dumps[0] == dumps[1]
    return whole


@pytest.mark.parametrize("tokens_at_once", [1, 9, 1000])
def test_thinking_text_and_calls_are_blocks(scripted, tokens_at_once):
    scripted.engine.tokens_at_once, scripted.engine.cached_tokens = tokens_at_once, 16
    message = both_ways(scripted, ANSWER, tools=[WEATHER])
    thought, said, *calls = message.content
    assert (thought.thinking, said.text) == ("Hm.", "Wait.") and thought.signature
    assert [made.input for made in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert calls[0].id != calls[1].id and message.stop_reason == "tool_use"
    assert message.usage.cache_read_input_tokens == 16
    assert message.usage.input_tokens == len(scripted.submission.prompt) - 16
    counted = scripted.anthropic.messages.count_tokens(
        model="tiny", messages=[HELLO], tools=[WEATHER]
    )
    assert counted.input_tokens == len(scripted.submission.prompt)


def test_events_come_in_order_and_a_ping_waits_for_the_start(scripted):
    scripted.engine.tokens_at_once = 1000
    scripted.will_say(SILENCE, "<think>Hm.</think>Yes.")
    events = events_of(scripted.http.post(f"{PATH}?beta=true", json=ASKED | {"stream": True}))
    assert [(e.get("delta", {}).get("type") or e["type"], e.get("index")) for e in events] == [
        ("message_start", None),
        ("ping", None),
        ("content_block_start", 0),
        ("thinking_delta", 0),
        ("signature_delta", 0),
        ("content_block_stop", 0),
        ("content_block_start", 1),
        ("text_delta", 1),
        ("content_block_stop", 1),
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_each_reason_to_stop(scripted):
    assert both_ways(scripted, "Yes.").stop_reason == "end_turn"
    assert both_ways(scripted, "Yes.", max_tokens=2).stop_reason == "max_tokens"
    stopped = both_ways(scripted, "one, two", stop_sequences=["never", ", t"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", t")
    assert stopped.content[0].text == "one"
    scripted.engine.context = len(scripted.submission.prompt) + 2
    assert both_ways(scripted, "Yes.").stop_reason == "model_context_window_exceeded"


def test_a_cut_call_has_an_object_for_its_input(scripted):
    scripted.will_say(call("weather", city="Oslo"))
    cut = call("weather", city="Oslo").index("lo")
    message = scripted.anthropic.messages.create(**ASKED | {"max_tokens": cut}, tools=[WEATHER])
    assert (message.content[0].input, message.stop_reason) == ({"city": "Os"}, "max_tokens")


def test_a_bad_call_does_not_pass_for_one_with_less_input(scripted):
    arguments = '{"city": "Os"lo"}'
    scripted.will_say(f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>')
    message = scripted.anthropic.messages.create(**ASKED, tools=[WEATHER])
    assert list(message.content[0].input) == ["arguments"]


@pytest.mark.parametrize(
    ("stop", "reason", "given"),
    [
        ("lo", "stop_sequence", {"arguments": '{"city": "Os'}),
        ("</tool_call>", "tool_use", {"city": "Oslo"}),
    ],
)
def test_a_stop_sequence_inside_a_call_is_reported(scripted, stop, reason, given):
    scripted.will_say(call("weather", city="Oslo"))
    message = scripted.anthropic.messages.create(**ASKED, tools=[WEATHER], stop_sequences=[stop])
    assert (message.stop_reason, message.content[0].input) == (reason, given)


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_finishes_a_loop(scripted, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks it up."""
        return f"Rain in {city}"

    scripted.will_say(call("weather", city="Oslo"))
    scripted.will_say("It rains.")
    runner = scripted.anthropic.beta.messages.tool_runner(**ASKED, tools=[weather], stream=stream)
    assert runner.until_done().content[0].text == "It rains."
    assert "Rain in Oslo" in scripted.prompt


def test_no_tokens_may_be_asked_for_to_fill_the_cache(scripted):
    message = both_ways(scripted, "Yes.", max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert "Hello" in scripted.prompt


def test_text_documents_and_search_results_reach_the_model():
    document = {"type": "document", "source": {"type": "text", "data": "A page"}}
    found = {"type": "search_result", "source": "wiki", "content": [text("A hit")]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [document, found]}
    request = neutral_request(ASKED | {"messages": [{"role": "user", "content": [result]}]})
    assert (request.messages[0].content, request.left_out) == ("A page\nwiki\nA hit", [])


def test_a_streamed_input_that_is_no_object_can_be_sent_back(scripted):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": [1]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No"}
    turns = [HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    scripted.anthropic.messages.create(**ASKED | {"messages": turns}, tools=[WEATHER])
    assert "<s>assistant\nweather in </s><s>tool\nNo" in scripted.prompt


def test_a_history_renders_as_the_same_chat_completion_does(scripted):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("No"), text("data")]}
    turns = [HELLO, {"role": "assistant", "content": [text("Wait."), use]}]
    turns.append({"role": "user", "content": [result | {"is_error": True}, text("Go on")]})
    system = [text("Be brief."), text("Be kind.") | {"cache_control": {"type": "ephemeral"}}]
    scripted.anthropic.messages.create(
        **ASKED | {"messages": turns}, system=system, tools=[WEATHER]
    )
    translated = scripted.prompt

    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [{"role": "system", "content": "Be brief.\nBe kind."}, HELLO]
    messages.append(
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": function}]}
    )
    messages += [
        {"role": "tool", "content": "Error: No\ndata"},
        {"role": "user", "content": "Go on"},
    ]
    scripted.chat(messages=messages, tools=[{"function": WEATHER}])
    assert translated == scripted.prompt


def test_a_last_turn_of_the_assistant_is_continued(scripted):
    scripted.anthropic.messages.create(
        **ASKED | {"messages": [HELLO, {"role": "assistant", "content": "It is"}]}
    )
    assert scripted.prompt.endswith("<s>assistant\nIt is")


def test_an_empty_turn_of_the_users_does_not_continue_the_answer_before_it(scripted):
    turns = [HELLO, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": []}]
    scripted.anthropic.messages.create(**ASKED | {"messages": turns})
    assert scripted.prompt.endswith("Yes</s><s>user\n</s><s>assistant\n")


def test_a_tools_examples_and_a_failed_status_reach_the_model():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No", "status": "failed"}
    tool = WEATHER | {"input_examples": [{"city": "Tromsø"}]}
    request = neutral_request(said(result) | {"tools": [tool]})
    assert request.messages[0].content == "Error: No"
    described = 'Looks it up.\n\nExamples of its input: [{"city":"Tromsø"}]'
    assert request.tools[0].function.description == described


def test_settings_reach_the_sampler(scripted):
    settings = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 3}
    settings["thinking"] = {"type": "enabled", "budget_tokens": 12}
    settings["output_config"] = {"format": {"type": "json_schema", "schema": CITY}}
    scripted.http.post(PATH, json=ASKED | settings).raise_for_status()
    sampling = scripted.submission.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.seed) == (0.5, 0.9, 7, 3)
    assert sampling.thought_budget.tokens == 12 and "city" in sampling.grammar.text

    forced = {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}}
    scripted.http.post(PATH, json=ASKED | forced | {"thinking": {"type": "disabled"}})
    sampling = scripted.submission.sampling
    assert sampling.thought_budget.tokens == 0 and "weather" in sampling.grammar.text


def test_what_an_agent_can_do_without_is_left_out_and_named(scripted):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    body = ASKED | {"messages": [{"role": "user", "content": [result]}]}
    body["tools"] = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    response = scripted.http.post(PATH, json=body)
    assert response.headers["x-stillup-unenforced"] == "hosted_tools, media_in_tool_results"
    assert "An image or a file is left out" in scripted.prompt
    assert "web_search" not in scripted.prompt


REMINDER = {"role": "system", "content": "Hurry"}


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"tools": [{"type": "computer_toolset_20260801"}]}, "hosted_tools"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "task_budget"),
        ({"messages": [HELLO, REMINDER | {"clear_at": "next_user_message"}]}, "context_management"),
        ({"messages": [HELLO, REMINDER | {"output_config": {"effort": "low"}}]}, "turn_effort"),
        ({"thinking": {"type": "between_tools"}}, "thinking_between_tools"),
    ],
)
def test_an_option_that_is_not_obeyed_is_named(scripted, changes, name):
    response = scripted.http.post(PATH, json=ASKED | changes)
    assert response.headers["x-stillup-unenforced"] == name


SHOWN = (
    "{% for m in messages if m.role != 'system' %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
)
TEMPLATES = {
    "keeps": models.TEMPLATE,
    "hoists": "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}" + SHOWN,
    "drops": "{{ messages[0].content }}" + SHOWN,
    "refuses": "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}"
    "{% endfor %}{{ messages[0].content }}" + SHOWN,
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_of_claude_codes_prompts_begins_with_the_last(tiny, template):
    with scripted_server(tiny, chat_template=TEMPLATES[template]) as server:
        turns, last = [], ""
        for number in range(3):
            turns += [HELLO, {"role": "system", "content": f"Reminder {number}"}]
            system = [text(f"x-anthropic-billing-header: cch={number};"), text("Be brief.")]
            body = ASKED | {"system": system, "messages": turns, "add_generation_prompt": False}
            server.http.post(PATH, json=body).raise_for_status()
            assert server.prompt.startswith(last) and f"Reminder {number}" in server.prompt
            turns, last = [*turns, {"role": "assistant", "content": "Hello."}], server.prompt


def said(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"messages": []}, 400, "messages"),
        ({"max_tokens": -1}, 400, "max_tokens"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"stop_sequences": [1]}, 400, "stop_sequences"),
        ({"model": "other"}, 404, "other"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "mcp_servers"),
        ({"tools": [{"input_schema": CITY}]}, 400, "needs a name"),
        ({"output_format": {"type": "json_schema", "schema": {"type": 5}}}, 400, "output_config"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, 400, "tool_choice"),
        (said(IMAGE), 400, "not image"),
        (said(text("a"), role="pirate"), 400, "messages.0.role"),
        (said({"type": "tool_use", "id": "a", "name": "b"}), 400, "tool_use"),
        (said({"type": "tool_result", "content": [0] * MAX_PARTS}), 400, "the limit is"),
        (said(text("forbidden")), 400, "that word is forbidden"),
        (said(text("x" * 5000)), 400, "prompt is too long: 5018 tokens > 4095 maximum"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_has_anthropics_form(scripted, changes, status, words):
    response = scripted.http.post(PATH, json=ASKED | {"stream": True} | changes)
    assert response.status_code == status and response.json()["type"] == "error"
    assert words in response.json()["error"]["message"]


def test_a_failure_in_mid_stream_is_an_error_event(scripted):
    scripted.will_say("Half", SILENCE, RequestError("The server shut down.", 503))
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(scripted.anthropic.messages.create(**ASKED, stream=True))


def test_the_key_may_come_in_either_header(tiny):
    with scripted_server(tiny, api_key="secret") as server:
        with pytest.raises(anthropic.AuthenticationError) as caught:
            server.anthropic.messages.create(**ASKED)
        assert caught.value.body["type"] == "error"
        for key in {"api_key": "secret"}, {"auth_token": "secret"}:
            assert server.anthropic.with_options(**key).messages.create(**ASKED).content
