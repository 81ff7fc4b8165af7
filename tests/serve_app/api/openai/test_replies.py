"""Chat replies, for answers that a script dictates."""

import pytest

from contracts.errors import RequestError
from serve_app.api import reply
from tests.support.scripted import SILENCE, call, events_of

WEATHER = {"type": "function", "function": {"name": "weather"}}
ANSWER = f"<think>Hm.</think>Wait.\n{call('weather', city='Oslo')}{call('weather', city='Rome')}"


# With a stop string, even an answer that is not streamed is read as it comes.
@pytest.mark.parametrize("stop", [None, "never said"])
@pytest.mark.parametrize("tokens_at_once", [1, 7])
def test_the_whole_reply_is_what_the_stream_joins_to(scripted, stop, tokens_at_once):
    scripted.engine.tokens_at_once = tokens_at_once
    options = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "stop": stop}
    scripted.will_say(ANSWER)
    scripted.will_say(ANSWER)
    [whole] = scripted.openai.chat.completions.create(tools=[WEATHER], **options).choices
    with scripted.openai.chat.completions.stream(tools=[WEATHER], **options) as stream:
        [joined] = stream.until_done().current_completion_snapshot.choices
    for choice in whole, joined:
        message = choice.message
        assert (message.reasoning, message.content) == ("Hm.", "Wait.")
        arguments = [made.function.arguments for made in message.tool_calls]
        assert arguments == ['{"city": "Oslo"}', '{"city": "Rome"}']
        assert choice.finish_reason == "tool_calls"


def test_a_recovery_keeps_back_the_status_but_not_for_long(scripted, monkeypatch):
    scripted.engine.state = "recovering"
    too_long = RequestError("The engine did not recover.", 503)
    scripted.will_say(SILENCE, too_long)
    assert scripted.chat(stream=True).status_code == 503

    monkeypatch.setattr(reply, "_STATUS_KEPT_BACK_SECONDS", 0)
    scripted.will_say(SILENCE, too_long)
    response = scripted.chat(stream=True)
    assert response.text.startswith(": keep-alive\n\n") and response.text.endswith("[DONE]\n\n")
    [event] = events_of(response)
    assert event["error"]["message"] == too_long.message


def test_a_hidden_thought_does_not_leave_the_stream_silent(scripted, monkeypatch):
    monkeypatch.setattr(reply, "_QUIET_SECONDS", 0)
    scripted.will_say("<think>A long thought.</think>Yes.")
    response = scripted.chat(stream=True, include_reasoning=False)
    assert ": keep-alive" in response.text and "reasoning" not in response.text
