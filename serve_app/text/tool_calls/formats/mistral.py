"""The two formats of Mistral and Mixtral: a list up to version 7 of the tokenizer, then names.

[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}}]
[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}

Version 11, which is Mistral Small 3.2's, may put `[CALL_ID]` and an id after the name.
"""

import regex

from serve_app.text.tool_calls.interface import BARE_NAME, CallFormat, Layout

MISTRAL = CallFormat(
    sign=r"\[TOOL_CALLS\]",
    openers=("[TOOL_CALLS]",),
    inner_markers=("[CALL_ID]", "[ARGS]"),
    reserved=True,
    listed=True,
    layout=Layout(head="{name}[ARGS]"),
    head=regex.compile(
        rf"(?P<name>{BARE_NAME})(?:\[CALL_ID\]\w{{0,64}})?(?:\[ARGS\]\s*)?(?=\{{)",
    ),
)
