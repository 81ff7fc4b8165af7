"""Each bad request is refused in OpenAI's form while a bystander streams undisturbed."""

import pytest

from tests.support import models

BYSTANDER = {"prompt": models.random_tokens(20), "max_tokens": 60, "temperature": 1, "seed": 1}
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def said(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def prompted(**fields):
    return {"prompt": [5]} | fields


REFUSED = [
    (TEXT, {}, 400, "prompt"),
    (TEXT, {"prompt": ""}, 400, "prompt"),
    (TEXT, {"prompt": []}, 400, "prompt"),
    (TEXT, {"prompt": [[5], []]}, 400, "prompt"),
    (TEXT, {"prompt": {"a": 1}}, 400, "prompt"),
    (TEXT, {"prompt": [5, 1.5]}, 400, "prompt"),
    (TEXT, {"prompt": [-1]}, 400, "prompt"),
    (TEXT, {"prompt": [models.VOCAB]}, 400, "prompt"),
    (TEXT, {"prompt": [2**40]}, 400, "prompt"),
    (TEXT, {"prompt": [5] * 4096}, 400, "maximum context length is 4096 tokens"),
    (TEXT, {"prompt": "x" * 5000}, 400, "has 5000 tokens"),
    (TEXT, prompted(stop_token_ids=[models.VOCAB]), 400, "stop_token_ids"),
    (TEXT, prompted(max_tokens=-1), 400, "max_tokens"),
    (TEXT, prompted(max_tokens="many"), 400, "max_tokens"),
    (TEXT, prompted(temperature=-0.1), 400, "temperature"),
    (TEXT, prompted(temperature=1e308), 400, "temperature"),
    (TEXT, prompted(temperature="nan"), 400, "temperature"),
    (TEXT, prompted(top_p=1.1), 400, "top_p"),
    (TEXT, prompted(top_k=-2), 400, "top_k"),
    (TEXT, prompted(n=0), 400, "n"),
    (TEXT, prompted(stop=[1]), 400, "stop"),
    (TEXT, prompted(model="other"), 404, "other"),
    (TEXT, b'{"prompt": ', 400, "JSON"),
    (TEXT, b'{"prompt": [5], "temperature": NaN}', 400, "JSON"),
    (TEXT, b'{"prompt": "\\ud800"}', 400, "JSON"),
    (TEXT, b"\xff\xfe", 400, "JSON"),
    (TEXT, b"[]", 400, "The body"),
    (TEXT, b"[" * 100_000, 400, "JSON"),
    (TEXT, b" " * (65 * 2**20), 413, "larger"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": "hello"}, 400, "messages"),
    (CHAT, said("hello", role="pirate"), 400, "messages.0.role"),
    (CHAT, said([{"type": "image_url", "image_url": {"url": "x"}}]), 400, "not image_url"),
    (CHAT, said([{"type": "text"}]), 400, "text"),
    (CHAT, said("forbidden"), 400, "that word is forbidden"),
    (CHAT, said("hello") | {"chat_template_kwargs": {"tokenize": True}}, 400, "tokenize"),
    ("/v1/nothing", {}, 404, "/v1/nothing"),
    ("/health", {}, 405, "Not Allowed"),
]
EXTREME = [
    {"temperature": 1e-300},
    {"temperature": 1e4, "top_p": 1e-300},
    {"temperature": 1e-5, "top_p": 0.5, "min_p": 1e-300},
    {"top_k": 10**18, "seed": 2**64 - 1, "n": 2},
    {"top_p": 0, "top_k": None, "stop": [], "unknown": {"a": 1}},
]


@pytest.fixture(scope="module")
def undisturbed(server):
    return server.stream(**BYSTANDER).result()


@pytest.fixture(autouse=True)
def bystander(server, undisturbed):
    stream = server.stream(**BYSTANDER)
    yield
    assert stream.result() == undisturbed
    assert server.until_idle()["epoch"] == 1


@pytest.mark.parametrize(
    ("route", "body", "status", "words"), REFUSED, ids=lambda value: repr(value)[:40]
)
def test_refused(server, route, body, status, words):
    sent = {"content": body} if isinstance(body, bytes) else {"json": body | {"stream": True}}
    response = server.http.post(route, **sent)
    error = response.json()["error"]
    assert response.status_code == status
    assert error.keys() == {"message", "type", "param", "code"}
    assert words in error["message"]


@pytest.mark.parametrize("fields", EXTREME, ids=str)
def test_extreme_numbers_get_a_sensible_answer(server, fields):
    reply = server.complete(**prompted(ignore_eos=True, return_token_ids=True, **fields)).json()
    tokens = reply["choices"][0]["token_ids"]
    assert len(tokens) == 16 and len(set(tokens)) > 1 and max(tokens) < models.VOCAB
