"""Bodies that are drawn from the schemas of the agents' dialects get an answer or a refusal."""

import json
import random

import pytest

from serve_app.api.messages.bodies import MessagesBody
from serve_app.api.responses.bodies import ResponsesBody
from tests.support.fuzz import value_for


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "form", "sound"),
    [
        ("/v1/messages", MessagesBody, {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/responses", ResponsesBody, {"input": "Hi"}),
    ],
)
def test_none_gets_a_500(scripted, path, form, sound):
    rng, statuses = random.Random(0), set()
    schema = json.loads(json.dumps(form.model_json_schema()).replace("oneOf", "anyOf"))
    names = [name for name in schema["properties"] if name != "background"]
    for _ in range(300):
        drawn = rng.choices([*names, *sound, *sound, "tools"], k=rng.randint(1, 2))
        body = sound | {name: value_for(schema["properties"][name], schema, rng) for name in drawn}
        response = scripted.http.post(path, json=body | {"stream": rng.random() < 0.5})
        statuses.add(response.status_code)
        assert response.status_code < 500, body
    assert {200, 400} <= statuses
