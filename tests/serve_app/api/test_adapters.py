"""Adapters on a real server with two ingresses, against peft."""

import shutil

import pytest

from tests.support.adapters import is_pefts_answer, write_adapter
from tests.support.models import random_tokens

PROMPT = random_tokens(40, seed=77)
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
HELLO = [{"role": "user", "content": "Hello"}]


def load(server, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path)} | more
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def complete(server, model):
    """The answer, and the prompt's tokens that came from the cache."""
    reply = server.complete(model=model, max_tokens=6, **GREEDY).raise_for_status().json()
    assert reply["model"] == model
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["token_ids"], cached


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return [write_adapter(tiny, tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


@pytest.fixture
def loaded(shared_server, folders, tmp_path):
    """The folder from which the first was loaded as `tuned`."""
    folder = shutil.copytree(folders[0], tmp_path / "tuned")
    load(shared_server, "tuned", folder).raise_for_status()
    yield folder
    unload(shared_server, "tuned")


def test_every_dialect_and_the_list_of_models_know_it(shared_server, loaded):
    openai, anthropic = shared_server.openai, shared_server.anthropic
    assert [model.id for model in openai.models.list()] == ["tiny", "alias", "tuned"]
    card = openai.models.retrieve("tuned")
    assert (card.parent, card.root) == ("tiny", str(loaded))
    texts = {}
    for model in ("tiny", "tuned"):
        common = {"model": model, "extra_body": {"temperature": 0}}
        chat = openai.chat.completions.create(messages=HELLO, max_tokens=16, **common)
        response = openai.responses.create(input=HELLO, max_output_tokens=16, **common)
        message = anthropic.messages.create(messages=HELLO, max_tokens=16, **common)
        texts[model] = chat.choices[0].message.content
        assert response.output_text == message.content[0].text == texts[model]
        assert chat.model == response.model == message.model == model
    assert texts["tiny"] != texts["tuned"]


def test_replacing_and_unloading_leave_a_running_request_and_its_cache_apart(
    shared_server, tiny, folders, loaded
):
    server = shared_server
    old = complete(server, "tuned")[0]
    assert is_pefts_answer(tiny, folders[0], PROMPT, old)
    assert complete(server, "tuned") == (old, 32)
    running = server.stream(model="tuned", max_tokens=300, **GREEDY)
    running.reach(1)
    shutil.copytree(folders[1], loaded, dirs_exist_ok=True)
    assert complete(server, "tuned") == (old, 32)
    assert load(server, "tuned", loaded).status_code == 400
    load(server, "tuned", loaded, load_inplace=True).raise_for_status()
    shutil.rmtree(loaded)
    new, cached = complete(server, "tuned")
    assert cached == 0 and is_pefts_answer(tiny, folders[1], PROMPT, new)
    assert [complete(server, "tuned") for _ in range(4)] == [(new, 32)] * 4  # on either ingress
    unload(server, "tuned").raise_for_status()
    assert {server.complete(model="tuned", prompt="a").status_code for _ in range(4)} == {404}
    assert is_pefts_answer(tiny, folders[0], PROMPT, running.result())


def test_a_bad_request_to_load_or_unload_says_why(shared_server, tiny, folders):
    server = shared_server
    refusals = [
        (load(server, "new", "/no/such/folder"), 400, "is not a folder"),
        (load(server, "new", "~nobody-of-that-name/adapter"), 400, "is not a folder"),
        (load(server, "new", "/" + "long" * 100), 400, "is not a folder"),
        (load(server, "new", tiny), 400, "adapter_config.json"),
        (load(server, "", folders[0]), 400, "lora_name"),
        (load(server, "alias", folders[0], load_inplace=True), 400, "base model"),
        (load(server, "new", folders[0], base_model_name="other"), 404, "does not exist"),
        (unload(server, "new"), 404, "does not exist"),
        (unload(server, "tiny"), 400, "base model"),
    ]
    for reply, status, words in refusals:
        assert reply.status_code == status and words in reply.json()["error"]["message"]
    assert len(server.openai.models.list().data) == 2
