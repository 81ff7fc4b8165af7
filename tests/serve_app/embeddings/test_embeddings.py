"""The routes on two trained models, against sentence-transformers' own answers."""

import asyncio
import copy
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from contracts.settings import Settings
from serve_app.embeddings.deployment import run_isolating_failures
from serve_app.embeddings.jobs import Job
from serve_app.embeddings.served_encoder import ServedEncoder
from tests.support.local_handle import LocalHandle
from tests.support.scripted import scripted_server
from tests.support.server import Server

NAMES = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "Where do bees live?"
TEXTS = ["Paris is in France.", "Bees live in hives.", "", "Så 😀", "https://example.invalid/a.png"]
LONG = "Bees make honey from nectar. " * 90


def close(found, expected):
    return np.allclose(found, expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def library():
    module = pytest.importorskip("sentence_transformers")
    try:
        return SimpleNamespace(
            embedder=module.SentenceTransformer(NAMES["embedder"], device="cpu"),
            reranker=module.CrossEncoder(NAMES["reranker"], device="cpu"),
        )
    except OSError as error:
        pytest.skip(f"The hub didn't provide the models: {error}")


class LocalEncoder:
    def __init__(self, name):
        from serve_app.embeddings.model import EncoderModel

        self.settings = Settings(model=NAMES[name], served_model_name=name, device="cpu")
        self.model = EncoderModel(self.settings)

    async def encode(self, job):
        await asyncio.sleep(0)
        return run_isolating_failures(self.model, [job])[0]


@pytest.fixture(scope="module")
def encoders(library):
    return {name: LocalEncoder(name) for name in NAMES}


@pytest.fixture(scope="module")
def local(tiny, encoders):
    served = {name: ServedEncoder(e.settings, LocalHandle(e)) for name, e in encoders.items()}
    with scripted_server(tiny, encoders=lambda name: served[name or "embedder"]) as server:
        yield server


def embed(server, given, **options):
    reply = server.openai.embeddings.create(model="embedder", input=given, **options)
    assert [row.index for row in reply.data] == list(range(len(reply.data)))
    return [row.embedding for row in reply.data]


def score(server, model, **body):
    reply = server.http.post("/score", json={"model": model} | body).raise_for_status()
    return [row["score"] for row in reply.json()["data"]]


def test_embeddings_equal_the_librarys_in_every_form(local, library):
    texts = [f"{text} {number}" for number in range(8) for text in TEXTS]  # more than one job's
    expected = library.embedder.encode(texts)
    assert close(embed(local, texts), expected)
    assert close(embed(local, texts[0], encoding_format="float"), expected[:1])
    tokens = library.embedder.tokenizer(texts[:3])["input_ids"]
    assert close(embed(local, tokens), expected[:3]) and close(embed(local, tokens[1]), expected[1])
    short = library.embedder.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert close(embed(local, TEXTS, dimensions=8), short)
    usage = local.openai.embeddings.create(model="embedder", input=texts[:3]).usage
    assert usage.prompt_tokens == sum(map(len, tokens))


def test_scores_equal_the_librarys(local, library):
    expected = library.reranker.predict([(QUERY, text) for text in TEXTS])
    assert close(score(local, "reranker", text_1=QUERY, text_2=TEXTS), expected)
    paired = library.reranker.predict(list(zip(TEXTS, TEXTS[::-1], strict=True)))
    assert close(score(local, "reranker", queries=TEXTS, documents=TEXTS[::-1]), paired)
    cosines = library.embedder.encode(TEXTS) @ library.embedder.encode(QUERY)
    assert close(score(local, "embedder", text_1=QUERY, text_2=TEXTS), cosines)

    body = {"model": "reranker", "query": QUERY, "documents": [{"text": t} for t in TEXTS]}
    body |= {"max_tokens_per_doc": 0, "instruction": ""}  # These ask for nothing.
    best, second = local.http.post("/v2/rerank", json=body | {"top_n": 2}).json()["results"]
    assert [best["index"], second["index"]] == np.argsort(-expected)[:2].tolist()
    assert best["document"]["text"] == TEXTS[1] and close(best["relevance_score"], expected[1])


def test_a_long_input_is_refused_unless_the_request_asks_to_truncate(local, library):
    for given in ["Short"] * 33 + [LONG], [[5]] * 33 + [[5] * 257], [""] * 33 + [" " * 10**5 + "a"]:
        refusal = local.http.post("/v1/embeddings", json={"input": given})
        assert refusal.status_code == 400 and "Input 33 is longer" in refusal.text
    for model in NAMES:
        body = {"model": model, "query": QUERY, "documents": [LONG]}
        assert local.http.post("/rerank", json=body).status_code == 400

    truncated = embed(local, LONG * 100, extra_body={"truncate_prompt_tokens": -1})
    assert close(truncated, library.embedder.encode(LONG))
    for given in LONG, library.embedder.tokenizer(LONG)["input_ids"]:
        truncated = embed(local, given, extra_body={"truncate_prompt_tokens": 5})
        assert close(truncated, library.embedder.encode("Bees make honey"))
    scores = score(local, "reranker", text_1=QUERY, text_2=LONG, truncate_prompt_tokens=-1)
    assert close(scores, library.reranker.predict([(QUERY, LONG)]))


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [[]]}, "input"),
        ("/v1/embeddings", {"input": [None]}, "input.0: "),
        ("/v1/embeddings", {"input": ["a", [5]]}, "all text or all token ids"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "the limit is 2048"),
        ("/v1/embeddings", {"input": [30522]}, "below 30522"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most the model's 384"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "from 3 to 256"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize is not supported"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, "is a reranker"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "a"}]}, "documents"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a"]}, "as many queries as documents"),
        ("/v1/score", [], "The body"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_cause(local, path, body, words):
    response = local.http.post(path, json=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_the_jobs_of_a_batch_get_their_own_answers_and_fail_alone(encoders, library):
    model = encoders["embedder"].model
    jobs = [Job(TEXTS[:2]), Job([LONG]), Job([(QUERY, QUERY)]), Job(TEXTS[2:]), Job([LONG], 5)]
    for failing in [], [Job([[-(10**6)]])]:  # No body could ask for that, and the model raises.
        first, long, pair, rest, cut, *failed = run_isolating_failures(model, jobs + failing)
        assert close([*first.values, *rest.values], library.embedder.encode(TEXTS))
        assert long.status == 400 and close(pair.values, [1]) and cut.tokens == 5
        assert [error.status for error in failed] == [500] * len(failing)


def test_limits_follow_the_table_of_positions_and_the_default_prompt(library, tmp_path):
    from serve_app.embeddings.model import EncoderModel

    edited = copy.deepcopy(library.embedder)
    edited.prompts, edited.default_prompt_name = {"query": "a b c: "}, "query"
    edited.save(str(tmp_path))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 1024}')
    model = EncoderModel(Settings(model=str(tmp_path), device="cpu"))
    long, cut, swallowed = model.run([Job([LONG]), Job([LONG], -1), Job([LONG], 6)])
    assert (long.status, cut.tokens) == (400, 512) and "from 7 to 512" in swallowed.message


@pytest.mark.slow
def test_a_real_server_answers_through_a_killed_encoder(library):
    models = [{"model": model, "served_model_name": name} for name, model in NAMES.items()]
    texts = [f"{number} {LONG[:200]}" for number in range(256)]
    with Server("--models", json.dumps(models), "--api-key", "key") as server:
        assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 401
        server.http.headers["Authorization"] = "Bearer key"
        contexts = {card.id: card.max_model_len for card in server.openai.models.list()}
        assert contexts == {"embedder": 256, "reranker": 512}
        assert "only for /v1/embeddings" in server.chat().text
        scores = score(server, "reranker", text_1=QUERY, text_2=TEXTS)
        assert close(scores, library.reranker.predict([(QUERY, text) for text in TEXTS]))

        victim = server.signal("encoder", "SIGSTOP")  # so that it dies with the request open
        with ThreadPoolExecutor(1) as client:
            embedding = client.submit(embed, server, texts)
            server.until(lambda status: status["requests"]["running"] or status["incidents"])
            victim.kill()
            assert close(embedding.result(), library.embedder.encode(texts))
        [incident] = server.until_ready(standby=False)["incidents"]
        assert incident["model"] == "embedder" and incident["pause_ms"] > 0
        assert "/v1/rerank" in server.log and "Traceback" not in server.log, server.log
