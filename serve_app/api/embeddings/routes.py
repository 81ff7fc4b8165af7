"""The routes for embeddings, reranking and scoring.

A body keeps its share of the reader's room until it is answered, since its text is held till then.
"""

import asyncio
from functools import partial

import orjson
from fastapi import FastAPI, Request, Response

from serve_app.api.body_reader import BodyReader
from serve_app.api.embeddings.bodies import EmbeddingBody, RerankBody, ScoreBody
from serve_app.api.embeddings.replies import Encodings
from serve_app.api.fields import Json, checked
from serve_app.api.http_output import json_response


def add_embeddings_routes(app: FastAPI, encodings: Encodings, bodies: BodyReader) -> None:
    @app.post("/v1/embeddings")
    async def embed(request: Request) -> Response:
        async with bodies.read(request, partial(checked, EmbeddingBody)) as body:
            reply = await encodings.embed(body)
        return json_response(reply | {"data": await asyncio.to_thread(_dumped, reply["data"])})

    @app.post("/rerank")
    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    async def rerank(request: Request) -> Response:
        async with bodies.read(request, partial(checked, RerankBody)) as body:
            return json_response(await encodings.rerank(body))

    @app.post("/score")
    @app.post("/v1/score")
    async def score(request: Request) -> Response:
        async with bodies.read(request, partial(checked, ScoreBody)) as body:
            return json_response(await encodings.score(body))


def _dumped(rows: list[Json]) -> list[orjson.Fragment]:
    """One by one, since a single call for millions of numbers would stall every stream."""
    return [orjson.Fragment(orjson.dumps(row)) for row in rows]
