"""What the two agents' dialects share: vLLM's fields, and turns that fit the template."""

import asyncio

import pytest

from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.responses.bodies import parsed, translated
from tests.support.scripted import ASKING, scripted_engine

DIALECTS = ["messages", "responses"]
# Like Mistral's: the user and the assistant must alternate, but for calls and their results.
ALTERNATING = (
    "{{ tools | tojson if tools else '' }}"
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}{% endfor %}"
)


def user(content):
    return {"role": "user", "content": content}


HISTORY = [
    user("Rules"),
    user("Task"),
    {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "Rain"},
    user("Reminder"),
    user("Go on"),
]


def test_a_users_turn_joins_the_one_before_if_roles_must_alternate(tiny):
    service = Dispatcher(scripted_engine(tiny, chat_template=ALTERNATING))
    prepared = asyncio.run(service.chat(translated(*parsed({"input": HISTORY}), None).request))
    expected = "[user]Rules\n\nTask[assistant]look[tool]Rain[assistant][user]Reminder\n\nGo on"
    assert prepared.prompt_texts == [expected]


def test_a_users_turns_stay_apart_if_the_template_takes_them(scripted):
    scripted.http.post("/v1/responses", json={"input": HISTORY}).raise_for_status()
    assert scripted.prompt.count("<s>user\n") == 4


@pytest.mark.parametrize("dialect", DIALECTS)
def test_vllms_fields_for_the_prompt_are_obeyed(scripted, dialect):
    path, body = ASKING[dialect]
    scripted.http.post(path, json=body | {"add_generation_prompt": False, "n": 1})
    assert scripted.prompt == "<s>user\nHello</s>"


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"logprobs": True},
        {"top_logprobs": 1},
        {"prompt_logprobs": 1},
        {"echo": True},
        {"max_completion_tokens": 5},
        {"documents": [{"text": "a"}]},
    ],
    ids=str,
)
def test_a_chats_field_that_cannot_be_obeyed_is_refused(scripted, dialect, fields):
    [name], (path, body) = fields, ASKING[dialect]
    response = scripted.http.post(path, json=body | fields)
    assert response.status_code == 400 and name in response.json()["error"]["message"]
