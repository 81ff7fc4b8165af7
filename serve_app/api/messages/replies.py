"""Anthropic's forms of an answer: a message, or the events that build one."""

import uuid

import orjson

from contracts.errors import RequestError
from serve_app.api.fields import Json
from serve_app.api.messages.errors import error_object
from serve_app.api.neutral.blocks import Block, BlockEvent, Blocks
from serve_app.api.neutral.events import Delta, joined
from serve_app.api.neutral.service import Prepared
from serve_app.api.reply import Reply
from serve_app.api.sse import named_events
from serve_app.text.conversation import CalledFunction
from serve_app.text.json_text import parse_json

# Clients drop a thought that has no signature. Nothing checks it when it comes back.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}


class MessagesReply(Reply):
    def __init__(self, prepared: Prepared) -> None:
        self._message: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message"}
        super().__init__(prepared, self._message["id"])
        self._message |= {"role": "assistant", "model": prepared.model}
        self._blocks, self._has_started = Blocks(), False

    def encode(self, chunks: list[Json], last: bool) -> bytes:
        return named_events(chunks)

    def keep_alive(self) -> bytes:
        return named_events([*self._start(), {"type": "ping"}])

    def failure(self, error: RequestError) -> list[Json]:
        return [error_object(error)]

    async def _whole(self, deltas: list[Delta]) -> Json:
        [answer] = joined(deltas)
        self._blocks.feed(answer)
        blocks, hit_limit = self._blocks.all, answer.finish_reason == "length"
        content = [_whole_block(block, hit_limit and block is blocks[-1]) for block in blocks]
        return self._message | {"content": content, "usage": self._usage()} | self._ending(answer)

    async def _chunks(self, deltas: list[Delta], last: bool) -> list[Json]:
        [delta], events = deltas, self._start()
        for event in self._blocks.feed(delta):
            events += _block_events(event)
        if last:
            ending = {"delta": self._ending(delta), "usage": self._usage()}
            events += [{"type": "message_delta"} | ending, {"type": "message_stop"}]
        return events

    def _start(self) -> list[Json]:
        """The event that must come before any other, unless it has been sent."""
        if self._has_started:
            return []
        self._has_started = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        empty["usage"] = self._usage()
        return [{"type": "message_start", "message": self._message | empty}]

    def _ending(self, delta: Delta) -> Json:
        reason = _STOP_REASONS[delta.finish_reason or "stop"]
        if reason == "max_tokens" and self._generation.ran_out_of_context:
            reason = "model_context_window_exceeded"
        if isinstance(delta.stop_reason, str) and (
            reason == "end_turn" or self._ends_in_mid_call()
        ):
            return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_reason}
        return {"stop_reason": reason, "stop_sequence": None}

    def _ends_in_mid_call(self) -> bool:
        blocks = self._blocks.all
        return bool(blocks) and blocks[-1].kind == "call" and not _is_json(blocks[-1].text)

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.answer_tokens,
        }


def _block_events(event: BlockEvent) -> list[Json]:
    block = event.block
    if event.step == "open":
        start = {"type": "content_block_start", "index": block.position}
        return [start | {"content_block": _empty_block(block)}]
    growth = {"type": "content_block_delta", "index": block.position}
    if event.step == "extend":
        kind, field = _DELTAS[block.kind]
        return [growth | {"delta": {"type": kind, field: event.text}}]
    stop = {"type": "content_block_stop", "index": block.position}
    if block.kind == "reasoning":
        return [growth | {"delta": {"type": "signature_delta", "signature": _SIGNATURE}}, stop]
    return [stop]


def _empty_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _whole_block(block: Block, is_cut: bool) -> Json:
    if block.kind == "reasoning":
        return _empty_block(block) | {"thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "content":
        return _empty_block(block) | {"text": block.text}
    return _empty_block(block) | {"input": _input_of(block, is_cut)}


def _is_json(arguments: str) -> bool:
    try:
        parse_json(arguments.encode().strip() or b"{}")
    except ValueError:
        return False
    return True


def _input_of(call: Block, is_cut: bool) -> orjson.Fragment | Json:
    """It has to be an object, even if `max_tokens` cut its text, or the model wrote it badly."""
    if not (is_cut or _is_json(call.text)):
        return {"arguments": call.text}  # The client would run a call with only the readable part.
    called = CalledFunction.model_validate({"name": call.name, "arguments": call.text})
    try:
        return orjson.Fragment(orjson.dumps(called.arguments))
    except orjson.JSONEncodeError:  # It is nested too deep, or has too large a number.
        return {"arguments": call.text}
