"""One response, and the numbered events that build it. This needs no engine and no tokenizer."""

import time
import uuid

from contracts.errors import RequestError
from serve_app.api.fields import Json
from serve_app.api.neutral.blocks import Block, Blocks
from serve_app.api.neutral.events import Delta, Usage
from serve_app.api.responses.tools import Callee, custom_input_in

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
# By the type of an item: what its events of text are named for, and the field of its whole text.
_TEXT_EVENTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ResponseWriter:
    """Each method that changes the response returns the events that say so."""

    def __init__(self, fields: Json, callees: dict[str, Callee]) -> None:
        self._fields, self._callees = fields, callees
        self._state: Json = {"status": "queued" if fields["background"] else "in_progress"}
        self._state |= {"error": None, "incomplete_details": None, "usage": None}
        self._blocks = Blocks()
        self._items: list[Json] = []  # those that are done
        self._open_item: Json = {}  # as it was when it was added
        self._sent = 0

    @property
    def id(self) -> str:
        return self._fields["id"]

    @property
    def status(self) -> str:
        return self._state["status"]

    def response(self) -> Json:
        return self._fields | self._state | {"output": list(self._items)}

    def create(self) -> list[Json]:
        """The opening events, unless they have been sent."""
        if self._sent:
            return []
        return [self._lifecycle_event("created"), self._lifecycle_event(self.status)]

    def in_progress(self) -> list[Json]:
        self._state["status"] = "in_progress"
        return [self._lifecycle_event("in_progress")]

    def add(self, delta: Delta) -> list[Json]:
        events, steps = [], self._blocks.feed(delta)
        for step in steps:
            if step.step == "open":
                events += self._open(step.block)
            elif step.step == "close":
                events += self._close(
                    step.block, delta.finish_reason == "length" and step is steps[-1]
                )
            elif self._open_item["type"] != "custom_tool_call":
                # A custom tool's input is known only once the arguments that hold it are whole.
                events.append(self._text_event("delta", step.text))
        return events

    def finish(self, is_cut: bool, usage: Usage, reasoning_tokens: int) -> list[Json]:
        self._state["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.answer_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.answer_tokens,
        }
        if is_cut:
            self._state |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        else:
            self._state |= {"status": "completed", "completed_at": int(time.time())}
        return [self._lifecycle_event(self.status)]

    def fail(self, error: RequestError) -> list[Json]:
        """An open item stays open: Codex would run half a call if it were said to be done."""
        # Codex tries again after any code but this one.
        is_hopeless = error.status in (400, 422) or error.code == "request_faulted"
        code = "invalid_prompt" if is_hopeless else "server_error"
        self._state |= {"status": "failed", "error": {"code": code, "message": error.message}}
        return [self._lifecycle_event("failed")]

    def cancel(self) -> list[Json]:
        """OpenAI has no event for this, and a stream must not just fall silent."""
        self._state["status"] = "cancelled"
        return [self._lifecycle_event("incomplete")]

    def _open(self, block: Block) -> list[Json]:
        item: Json = {
            "id": f"{_ID_PREFIXES[block.kind]}_{uuid.uuid4().hex}",
            "status": "in_progress",
        }
        if block.kind == "content":
            item |= {"type": "message", "role": "assistant", "content": []}
        elif block.kind == "reasoning":
            item |= {"type": "reasoning", "summary": [], "content": []}
        else:
            # The model may call a function that it was never offered.
            callee = self._callees.get(block.name, Callee(block.name))
            item |= {"call_id": block.call_id, "name": callee.name}
            if callee.namespace:
                item["namespace"] = callee.namespace
            if callee.is_custom:
                item |= {"type": "custom_tool_call", "input": ""}
            else:
                item |= {"type": "function_call", "arguments": ""}
        self._open_item = item
        events = [self._event("output_item.added", {"output_index": block.position, "item": item})]
        if block.kind == "content":
            events.append(self._item_event("content_part.added", {"part": _output_text("")}))
        return events

    def _close(self, block: Block, is_cut: bool) -> list[Json]:
        item = self._open_item | {"status": "incomplete" if is_cut else "completed"}
        text, events = block.text, []
        if item["type"] == "custom_tool_call":
            item["input"] = text = custom_input_in(text)
            events.append(self._text_event("delta", text))
        events.append(self._text_event("done", text))
        if item["type"] == "message":
            item["content"] = [_output_text(text)]
            events.append(self._item_event("content_part.done", {"part": _output_text(text)}))
        elif item["type"] == "reasoning":
            item["content"] = [{"type": "reasoning_text", "text": text}]
        elif item["type"] == "function_call":
            item["arguments"] = text
        self._items.append(item)
        done = self._event("output_item.done", {"output_index": block.position, "item": item})
        return [*events, done]

    def _text_event(self, step: str, text: str) -> Json:
        name, whole = _TEXT_EVENTS[self._open_item["type"]]
        fields: Json = {whole if step == "done" else "delta": text}
        if name == "output_text":
            fields["logprobs"] = []
        return self._item_event(f"{name}.{step}", fields)

    def _item_event(self, name: str, fields: Json) -> Json:
        fields |= {"item_id": self._open_item["id"], "output_index": len(self._items)}
        if "content" in self._open_item:
            fields["content_index"] = 0
        return self._event(name, fields)

    def _lifecycle_event(self, name: str) -> Json:
        return self._event(name, {"response": self.response()})

    def _event(self, name: str, fields: Json) -> Json:
        self._sent += 1
        return {"type": f"response.{name}", "sequence_number": self._sent - 1} | fields


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
