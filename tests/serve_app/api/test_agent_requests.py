"""What the two agents' dialects share: vLLM's fields, and turns that fit the template."""

import asyncio

from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.responses.bodies import parsed, translated
from tests.support.scripted import scripted_engine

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
    expected = "[user]Rules\n\nTask[assistant]look[tool]Rain\n\nReminder\n\nGo on"
    assert prepared.prompt_texts == [expected]


def test_a_users_turns_stay_apart_if_the_template_takes_them(scripted):
    scripted.http.post("/v1/responses", json={"input": HISTORY}).raise_for_status()
    assert scripted.prompt.count("<s>user\n") == 4
