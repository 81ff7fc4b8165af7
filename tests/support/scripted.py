"""The real routes, tokenizer and readers, on an engine that says what it is told to. No Ray."""

import asyncio
import itertools
import json
import random
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import partial

import uvicorn

from contracts.requests import Progress, PromptReport, Score
from contracts.settings import parse_settings
from modeling.checkpoint.files import read_model_spec
from serve_app.api.embeddings.replies import Encodings
from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.responses import background
from serve_app.api.responses.store import ResponseStore
from serve_app.api.routes import build_routes
from serve_app.metrics import RequestMetrics, Totals
from serve_app.text.model_text import Text
from tests.support.server import Api

SILENCE = object()  # in a script: the wake-up that a stream gets when no token has come for long
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50}
ASKING = {  # each way to ask for an answer: a path and a body
    "chat": ("/v1/chat/completions", _CHAT),
    "completions": ("/v1/completions", {"prompt": "Hello", "stream": True}),
    "messages": ("/v1/messages", _CHAT | {"model": "tiny"}),
    "responses": ("/v1/responses", {"input": "Hello"}),
    "background": ("/v1/responses", {"input": "Hello", "background": True, "stream": True}),
}


def call(name, **arguments):
    """A tool call, as a model writes it in Hermes' format."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedEngine:
    """Each choice gets the next script: texts, tokens, silences, events to wait for, an error."""

    def __init__(self, settings, text, context):
        self.settings, self._text, self._context = settings, text, context
        self.names = settings.served_model_name
        self.model = read_model_spec(settings)
        self.metrics = RequestMetrics(self.names[0], "scripted", Totals())
        self.request_ids, self.seeds = itertools.count(), random.Random(0)
        self.reset()

    def reset(self):
        self.context, self.state = self._context, "serving"
        self.scripts, self.submissions, self.playing = deque(), [], {}
        self.refusal, self.cached_tokens, self.tokens_at_once = None, 0, 1

    async def pool(self, name):
        """It is the whole fleet too."""
        return self

    async def read_text(self):
        return self._text

    def admit(self, prompts, count, tenant):
        if self.refusal:
            raise self.refusal

    def open(self, stream):
        stream.metrics, stream.opened_at = self.metrics, time.monotonic()
        self.submissions.append(stream.submission)
        script = self.scripts.popleft() if self.scripts else ["Hello."]
        self.playing[stream] = asyncio.create_task(self._play(stream, script))

    def close(self, stream):
        if task := self.playing.pop(stream, None):
            task.cancel()

    async def _play(self, stream, script):
        steps = []
        for step in script:
            steps += self._text.encode(step, False) if isinstance(step, str) else [step]
        if stream.answer:
            assert stream.answer.tolist() == steps[: len(stream.answer)]
        for step in [*steps, self._text.end_tokens[0]][len(stream.answer) :]:
            if isinstance(step, Exception):
                stream.fail(step)
                return
            if isinstance(step, threading.Event):
                await asyncio.to_thread(step.wait, 60)
            elif step is SILENCE:
                await asyncio.sleep(0.01)
                stream.wake_if_silent(float("inf"))
                await asyncio.sleep(0.01)
            elif self._deliver(stream, step):
                return
            if len(stream.answer) % self.tokens_at_once == 0:
                await asyncio.sleep(0)

    def _deliver(self, stream, token):
        """Returns whether that was the answer's last token."""
        submission, position = stream.submission, len(stream.answer)
        finish = "stop" if token in submission.stop_tokens else None
        if not finish and len(submission.prompt) + position + 1 == submission.max_length:
            finish = "length"
        score = None if submission.sampling.logprobs is None else Score(-0.5, [token], [-0.5])
        report = None if position else PromptReport(self.cached_tokens, 0.0, [])
        progress = Progress(submission.id, position, token, finish, score, report)
        stream.receive(progress, time.monotonic(), 0.0)
        return finish is not None


class Scripted(Api):
    def __init__(self, port, engine, text):
        super().__init__(port)
        self.engine, self._text = engine, text

    def will_say(self, *script):
        self.engine.scripts.append(script)

    def tokens(self, text):
        return self._text.encode(text, False)

    @property
    def submission(self):
        return self.engine.submissions[-1]

    @property
    def prompt(self):
        """The last request's, as text."""
        return self._text.decode(self.submission.prompt.tolist())


def scripted_engine(model, context=4096, **settings):
    settings = parse_settings({"model": str(model), "served_model_name": ["tiny"]} | settings)
    return ScriptedEngine(settings, Text(settings), context)


@contextmanager
def scripted_server(model, context=4096, encoders=None, request_log=None, **settings):
    engine = scripted_engine(model, context, **settings)
    settings, text = engine.settings, engine._text
    service = Dispatcher(engine, request_log)
    store = ResponseStore(partial(background.generate, service))
    app = build_routes(settings, service, None, store, Encodings(encoders))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Scripted(listener.getsockname()[1], engine, text)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def events_of(response):
    """A stream's JSON events. Where one has a name, that must be its type."""
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events
