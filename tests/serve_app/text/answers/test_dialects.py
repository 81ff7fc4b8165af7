"""In each family and dialect, a client gets an answer's parts, and can send them back."""

import json

import pytest

from tests.support.scripted import scripted_server

QUESTION = {"role": "user", "content": "Hi"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
PARTS = "Hm.", "So.", [("book", {"city": "Oslo"})]


def chat(server):
    asked = {"model": "tiny", "tools": [{"type": "function", "function": {"name": "book"}}]}
    with server.openai.chat.completions.stream(messages=[QUESTION], **asked) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message
    [call] = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
    server.openai.chat.completions.create(messages=[QUESTION, message.to_dict(), result], **asked)
    calls = [(call.function.name, json.loads(call.function.arguments))]
    return message.reasoning, message.content, calls


def messages(server):
    asked = {"model": "tiny", "max_tokens": 500, "tools": [{"name": "book", "input_schema": CITY}]}
    with server.anthropic.messages.stream(messages=[QUESTION], **asked) as stream:
        thought, said, call = blocks = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Booked."}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    server.anthropic.messages.create(messages=[QUESTION, *turns], **asked)
    return thought.thinking, said.text, [(call.name, call.input)]


def responses(server):
    asked = {"model": "tiny", "tools": [{"type": "function", "name": "book", "parameters": CITY}]}
    with server.openai.responses.stream(input=[QUESTION], **asked) as stream:
        response = stream.get_final_response()
    thought, _, call = response.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Booked."}
    server.openai.responses.create(input=[result], previous_response_id=response.id, **asked)
    return thought.content[0].text, response.output_text, [(call.name, json.loads(call.arguments))]


@pytest.fixture(scope="module")
def server(model):
    with scripted_server(model.folder, load_format="dummy") as server:
        yield server


@pytest.mark.parametrize("two_turns", [chat, messages, responses])
def test_a_call_and_its_result_reach_the_next_prompt(model, server, two_turns):
    server.will_say(model.family.write(*PARTS))
    assert two_turns(server) == PARTS
    assert 0 <= server.prompt.index("Oslo") < server.prompt.index("Booked.")
