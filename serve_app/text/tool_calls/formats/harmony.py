"""Harmony, the format of gpt-oss. An answer is a run of messages, each with a header.

<|channel|>analysis<|message|>A thought.<|end|>
<|start|>assistant<|channel|>commentary<|message|>A preamble for the user.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}<|call|>

There are no line breaks between them. An answer that calls nothing has its content in the channel
`final`, and ends with <|return|>. Thoughts and calls are all messages, so this format has a reader
and grammars of its own.
"""

import json

from serve_app.text.history import thought_of, with_one_call_each
from serve_app.text.tool_calls.interface import CallFormat, Json

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
NEXT_MESSAGE = f"{START}assistant"  # A prompt ends with this too.
NAMESPACE = "functions."


def _fitted_tool(tool: Json) -> Json:
    """The template joins a description, and some defaults, to its own text as if they were text."""
    function = {"description": ""} | tool["function"]
    properties = function.get("parameters", {}).get("properties")
    if isinstance(properties, dict):
        fitted = {name: _with_default_as_text(schema) for name, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": fitted}
    return tool | {"function": function}


def _with_default_as_text(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    if schema.get("enum") or schema.get("oneOf"):
        return schema | {"default": json.dumps(schema["default"])}
    return schema


def _fitted_history(messages: list[Json]) -> list[Json]:
    for message in messages:
        if thought := thought_of(message):
            message["thinking"] = thought
        if thought and "tool_calls" in message and (preamble := message["content"]):
            # The template refuses to take both, so the preamble's message rides in the thought's.
            message["thinking"] += f"{END}{NEXT_MESSAGE}{CHANNEL}commentary{MESSAGE}{preamble}"
            message["content"] = ""
    # The template shows only a message's first call, and takes every result for that call's.
    return with_one_call_each(messages)


HARMONY = CallFormat(
    sign=r"<\|channel\|>",
    openers=(START, CHANNEL),
    inner_markers=(CONSTRAIN, MESSAGE, END, CALL, RETURN),
    end_markers=(CALL, RETURN),
    fit_tool=_fitted_tool,
    fit_history=_fitted_history,
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)
