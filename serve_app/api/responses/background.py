"""An ingress's part in background responses: computing them, and streaming their events."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator

from contracts.errors import RequestError
from serve_app.api.neutral.agent_requests import AgentRequest
from serve_app.api.neutral.choices import Generation
from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.neutral.service import Prepared
from serve_app.api.openai.errors import error_object
from serve_app.api.responses.replies import reasoning_tokens
from serve_app.api.responses.store import Inputs, Job, ResponseStore, Step
from serve_app.api.sse import KEEP_ALIVE, named_events

# Each delta is a message to the store, and each event is kept, so tokens go there in bunches.
_SECONDS_BETWEEN_DELTAS = 0.1


def job_for(request: AgentRequest, prepared: Prepared, response_id: str) -> Job:
    seed = secrets.randbits(63) if request.seed is None else request.seed
    generation = prepared.generation
    request = request.model_copy(update={"seed": seed, "stream": True})
    patience = generation.settings.recovery_timeout
    return Job(request, response_id, generation.caller, patience, _inputs_of(generation))


def _inputs_of(generation: Generation) -> Inputs:
    settings, adapter = generation.settings, generation.adapter
    images = tuple(image.digest for image in generation.images)
    return Inputs(settings.model, settings.revision, adapter.digest if adapter else None, images)


async def generate(service: Dispatcher, job: Job) -> AsyncGenerator[Step, None]:
    prepared = await service.chat(job.request, job.caller)
    prepared.generation.reply_id = job.response_id
    if job.reads and job.inputs != _inputs_of(prepared.generation):
        message = "The model, its adapter or an image was replaced while it wrote this response."
        raise RequestError(message, 500)
    earlier = await asyncio.to_thread(prepared.generation.replay, job.reads)
    thoughts = [delta.reasoning for delta in earlier]
    with prepared.generation as generation:
        while not generation.done:
            for delta in await generation.read():
                thoughts.append(delta.reasoning)
                whole_thought = "".join(thoughts) if delta.finish_reason else ""
                yield Step(
                    delta, generation.usage(), await reasoning_tokens(prepared, whole_thought)
                )
                await asyncio.sleep(0 if delta.finish_reason else _SECONDS_BETWEEN_DELTAS)


async def follow(
    store: ResponseStore, owner: bytes, response_id: str, first: int
) -> AsyncIterator[bytes]:
    """A response's events from number `first` on. If it can't be followed, this raises at once."""
    events, has_ended = await store.events(owner, response_id, first)

    async def stream(events: list[bytes], has_ended: bool, following: int) -> AsyncIterator[bytes]:
        while True:
            following += len(events)
            yield b"".join(events) or KEEP_ALIVE
            if has_ended:
                return
            try:
                events, has_ended = await store.events(owner, response_id, following)
            except RequestError as error:
                lost = {"type": "error", "sequence_number": following} | error_object(error)
                yield named_events([lost | {"code": error.code, "message": error.message}])
                return

    return stream(events, has_ended, first)
