"""Answering each body, for a route, a Serve handle or a batch."""

import asyncio
import base64
import time
import uuid
from collections.abc import Callable

import numpy as np

from contracts.errors import RequestError
from serve_app.api.embeddings.bodies import EmbeddingBody, EncodingBody, RerankBody, ScoreBody
from serve_app.api.fields import Json
from serve_app.embeddings.jobs import Input
from serve_app.embeddings.served_encoder import ServedEncoder

_WRITTEN_INLINE = 2**14  # numbers; for fewer than this, a thread costs more than it saves


class Encodings:
    def __init__(self, encoder_named: Callable[[str | None], ServedEncoder]) -> None:
        self._encoder_named = encoder_named

    async def embed(self, body: EmbeddingBody) -> Json:
        vectors, reply = await self._encode(body, list(body.input), "embd")
        if (body.dimensions or 0) > vectors.shape[1]:
            message = f"dimensions can be at most the model's {vectors.shape[1]}."
            raise RequestError(message, param="dimensions")
        if vectors.size <= _WRITTEN_INLINE:
            data = _embeddings(vectors, body)
        else:
            data = await asyncio.to_thread(_embeddings, vectors, body)
        return reply | {"object": "list", "data": data}

    async def rerank(self, body: RerankBody) -> Json:
        scores, reply = await self._encode(body, body.pairs, "rerank")
        results = []
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist():
            result: Json = {"index": index, "relevance_score": float(scores[index])}
            if body.return_documents:
                result["document"] = {"text": body.documents[index]}
            results.append(result)
        return reply | {"results": results}

    async def score(self, body: ScoreBody) -> Json:
        scores, reply = await self._encode(body, body.pairs, "score")
        data = [
            {"index": index, "object": "score", "score": score}
            for index, score in enumerate(scores.tolist())
        ]
        return reply | {"object": "list", "data": data}

    async def _encode(
        self, body: EncodingBody, inputs: list[Input], id_prefix: str
    ) -> tuple[np.ndarray, Json]:
        """The model's output, and the fields that every reply has."""
        encoder = self._encoder_named(body.model)
        values, tokens, _ = await encoder.encode(inputs, body.truncate_prompt_tokens)
        return values, {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model or encoder.names[0],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _embeddings(vectors: np.ndarray, body: EmbeddingBody) -> list[Json]:
    if body.dimensions:
        vectors = _shortened(vectors, body.dimensions)

    def written(vector: np.ndarray) -> str | list[float]:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    return [
        {"index": index, "object": "embedding", "embedding": written(vector)}
        for index, vector in enumerate(vectors)
    ]


def _shortened(vectors: np.ndarray, dimensions: int) -> np.ndarray:
    """Each keeps its norm, so a model's unit vectors stay unit vectors, as OpenAI's do."""
    kept = vectors[:, :dimensions]
    before, after = (np.linalg.norm(rows, axis=1, keepdims=True) for rows in (vectors, kept))
    return kept * (before / np.maximum(after, 1e-12))
