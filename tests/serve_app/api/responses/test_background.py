"""Background responses and the store's limits, without Ray."""

import itertools
import threading

import openai
import pytest

from contracts.errors import RequestError
from serve_app.api.responses import store
from tests.support.scripted import SILENCE, call, events_of, scripted_server
from tests.support.server import wait_for

WEATHER = {"type": "function", "name": "weather"}
ASKED = {"model": "tiny", "input": "Hello", "background": True, "tools": [WEATHER]}
ANSWER = f"<think>Hm.</think>Så.\n{call('weather', city='Oslo')}"
LOST = RequestError("The ingress was lost.", 503)


def ended(server, response):
    retrieve = server.openai.responses.retrieve
    wait_for(lambda: retrieve(response.id).status not in ("queued", "in_progress"), 60)
    return retrieve(response.id)


def test_a_stream_is_resumed_with_no_event_lost_or_repeated(scripted):
    go_on, responses = threading.Event(), scripted.openai.responses
    scripted.will_say("One, ", go_on, "two.")
    with responses.create(**ASKED, stream=True) as stream:
        before = list(itertools.islice(stream, 6))
    response_id = before[0].response.id
    assert responses.retrieve(response_id).status == "in_progress"
    resumed = responses.retrieve(response_id, stream=True, starting_after=5)
    go_on.set()
    events = [*before, *resumed]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type.endswith("text.delta")) == "One, two."
    with responses.stream(response_id=response_id, starting_after=5) as again:
        assert again.get_final_response().output_text == "One, two."


# In a thought, in a character, in a marker, and in a call's arguments.
@pytest.mark.parametrize("tokens", [3, 7, 14, 62])
def test_another_ingress_goes_on_from_the_tokens_so_far(scripted, tokens):
    scripted.engine.cached_tokens, scripted.engine.tokens_at_once = 16, 1000
    scripted.will_say(*scripted.tokens(ANSWER)[:tokens], SILENCE, LOST)
    scripted.will_say(ANSWER)
    events = events_of(scripted.http.post("/v1/responses", json=ASKED | {"stream": True}))
    deltas = "".join(event.get("delta", "") for event in events)
    assert deltas == 'Hm.Så.{"city": "Oslo"}' and len(events[-1]["response"]["output"]) == 3
    usage = events[-1]["response"]["usage"]
    assert usage["output_tokens"] == len(scripted.tokens(ANSWER)) + 1
    assert usage["input_tokens_details"]["cached_tokens"] == 16
    assert usage["output_tokens_details"]["reasoning_tokens"] == 3
    first, second = scripted.engine.submissions
    assert first.sampling.seed == second.sampling.seed


def test_it_waits_for_a_full_queue_but_not_after_a_failure(scripted):
    scripted.engine.refusal = RequestError("The queue is full.", 429)
    response = scripted.openai.responses.create(**ASKED)
    assert response.status == "queued"
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        scripted.openai.responses.create(**ASKED, previous_response_id=response.id)
    scripted.will_say("Half", RequestError("The logits are NaN.", 500))
    scripted.engine.refusal = None
    assert ended(scripted, response).error.message == "The logits are NaN."


def test_cancelling_stops_the_work_and_ends_the_stream(scripted):
    scripted.will_say("One, ", never := threading.Event())
    response = scripted.openai.responses.create(**ASKED)
    wait_for(lambda: scripted.engine.playing, 60)
    following = scripted.openai.responses.retrieve(response.id, stream=True)
    assert scripted.openai.responses.cancel(response.id).status == "cancelled"
    assert list(following)[-1].response.status == "cancelled"
    wait_for(lambda: not scripted.engine.playing, 60)
    never.set()


def test_the_store_is_bounded_in_size_age_and_unfinished_responses(scripted, monkeypatch):
    responses = scripted.openai.responses

    def is_kept(response):
        return scripted.http.get(f"/v1/responses/{response.id}").is_success

    monkeypatch.setattr(store, "MAX_BYTES", 10_000)
    made = [responses.create(model="tiny", input="x" * 2500) for _ in range(3)]
    assert list(map(is_kept, made)) == [False, True, True]
    with pytest.raises(openai.RateLimitError):
        responses.create(**ASKED | {"input": "x" * 2500})
    monkeypatch.setattr(store, "MAX_AGE_SECONDS", 0)
    assert not any(map(is_kept, made))


def test_a_response_whose_events_would_fill_the_store_is_refused(scripted, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 100_000)
    kept = scripted.openai.responses.create(model="tiny", input="Hello")
    with pytest.raises(openai.RateLimitError):
        scripted.openai.responses.create(**ASKED, metadata={"a": "x" * 23_000})
    assert scripted.openai.responses.retrieve(kept.id) == kept


def test_one_key_cannot_reach_anothers_response(tiny):
    with scripted_server(tiny, api_key=["one", "two"]) as server:
        mine, theirs = (server.openai.with_options(api_key=k).responses for k in ("one", "two"))
        response = mine.create(**ASKED)
        for reach in theirs.retrieve, theirs.cancel, theirs.delete:
            with pytest.raises(openai.NotFoundError):
                reach(response.id)
        with pytest.raises(openai.NotFoundError):
            theirs.retrieve(response.id, stream=True)
        with pytest.raises(openai.NotFoundError):
            theirs.create(**ASKED, previous_response_id=response.id)
        assert list(mine.retrieve(response.id, stream=True))[-1].response.output_text == "Hello."
        assert server.http.get(f"/v1/responses/{response.id}").status_code == 401
