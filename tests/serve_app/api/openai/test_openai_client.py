import json
import socket
import time

import openai
import pytest

from tests.support import models

HELLO = [{"role": "user", "content": "Hello"}]
PROMPT = models.random_tokens(40)
LONG = {"ignore_eos": True, "return_token_ids": True}


def complete(server, extra=None, **options):
    options = {"model": "tiny", "prompt": PROMPT, "max_tokens": 40, "temperature": 0} | options
    return server.openai.completions.create(extra_body=LONG | (extra or {}), **options)


def chat(server, **options):
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 40, "temperature": 0} | options
    return server.openai.chat.completions.create(extra_body=LONG, **options)


def test_a_token_prompt_gets_the_reference_answer(server, tiny):
    reply = complete(server)
    assert reply.choices[0].token_ids == models.reference_answer(tiny, PROMPT, 40)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (40, 40)
    assert complete(server).usage.prompt_tokens_details.cached_tokens == 32


def test_a_streamed_chat_joins_to_the_whole_one(server):
    whole = chat(server)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].delta.role for c in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [c.choices[0].finish_reason for c in chunks][-1] == "length"
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert all(chunk.usage is None for chunk in chat(server, stream=True))


@pytest.mark.parametrize(
    "first", [{"type": "text", "text": "a"}, {"type": "input_text", "text": "a"}, "a"]
)
def test_the_ways_to_write_a_message_are_alike(server, first):
    plain = chat(server, messages=[{"role": "system", "content": "a\nb"}, *HELLO])
    parts = [first, {"type": "text", "text": "b"}]
    other = [{"role": "developer", "content": parts}, *HELLO]
    reply = chat(
        server, messages=other, max_tokens=None, max_completion_tokens=40, stop="", tools=[]
    )
    assert reply.choices[0].token_ids == plain.choices[0].token_ids


def test_a_seed_repeats_and_filters_narrow(server):
    def tokens(extra=None, **options):
        return complete(server, extra, **{"temperature": 1.5} | options).choices[0].token_ids

    assert tokens(seed=7) == tokens(seed=7) != tokens(seed=-(2**63))
    assert tokens() != tokens()
    assert (
        tokens({"top_k": 1}) == tokens(top_p=1e-4) == tokens({"min_p": 1}) == tokens(temperature=0)
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_ends_the_text(server, stream, keep):
    text = complete(server).choices[0].text
    stop = text[25:29]
    extra = {"include_stop_str_in_output": keep}
    reply = complete(server, extra, stop=["never there", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(c.text for c in choices) == text[: text.index(stop)] + stop * keep
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", stop)


def test_a_stop_token_ends_the_answer(server):
    tokens = complete(server).choices[0].token_ids
    reply = complete(server, {"stop_token_ids": [tokens[9]]})
    assert reply.choices[0].token_ids == tokens[: tokens.index(tokens[9]) + 1]
    assert (reply.choices[0].finish_reason, reply.choices[0].stop_reason) == ("stop", tokens[9])


def test_the_end_token_ends_a_chat_that_sets_no_limit(server):
    options = {"temperature": 20, "seed": 1, "extra_body": {"return_token_ids": True}}
    [choice] = server.openai.chat.completions.create(
        model="alias", messages=HELLO, **options
    ).choices
    assert choice.finish_reason == "stop" and choice.token_ids[-1] == models.END
    assert "</s>" not in choice.message.content


def test_several_prompts_and_several_choices(server):
    reply = complete(server, prompt=["one", "three"], n=2, temperature=1, seed=3)
    alone = complete(server, prompt="three", temperature=1, seed=3)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert reply.choices[2].text == alone.choices[0].text != reply.choices[3].text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 160)


def test_an_answer_runs_to_the_end_of_the_context(server):
    reply = complete(server, prompt=models.random_tokens(4090), max_tokens=10**18)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (6, "length")


def test_models_and_status(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny", "alias"]
    with pytest.raises(openai.NotFoundError):
        complete(server, model="other")
    status = server.until_idle()
    assert (status["state"], status["kv"]["total_blocks"]) == ("serving", 512)
    roles = ["ingress", "ingress", "engine", "supervisor", "scheduler", "kv_manager", "worker"]
    assert [actor["role"] for actor in status["actors"]] == roles
    assert len({actor["pid"] for actor in status["actors"]}) == len(roles)


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels_running_and_waiting_requests(server, stream):
    body = json.dumps({"prompt": [5], "n": 40, "max_tokens": 4000, "stream": stream} | LONG)
    time.sleep(1)  # Each ingress hears a moment late of the requests that the other opens and ends.
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        server.until(lambda status: status["requests"]["waiting"] >= 8)
        time.sleep(1)
        refused = server.complete(prompt=[5], n=30)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        before = server.status()
    assert server.until_idle()["steps"] - before["steps"] < 1000
