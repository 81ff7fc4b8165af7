"""The two formats of DeepSeek. Their published templates have no place for tools.

V3.1 writes the first of these between the markers of a call, and V3 and R1 the second:

weather<sep>{"city": "Oslo"}

function<sep>weather
```json
{"city": "Oslo"}
```
"""

import json
from collections.abc import Callable

import regex

from serve_app.text.tool_calls.interface import BARE_NAME, CallFormat, Json, Layout

_BAR, _BLANK = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"


def _marker(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', _BLANK)}{_BAR}>"


CALLS_BEGIN, CALLS_END = _marker("tool calls begin"), _marker("tool calls end")
CALL_BEGIN, CALL_END = _marker("tool call begin"), _marker("tool call end")
SEPARATOR = _marker("tool sep")


def _instructions_for(layout: Layout) -> Callable[[list[Json]], str]:
    def instructions(tools: list[Json]) -> str:
        lines = ["## Tools", "You have access to the following tools:"]
        for function in (tool["function"] for tool in tools):
            parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
            description = function.get("description", "")
            lines += ["", f"### {function['name']}", f"Description: {description}"]
            lines += ["", f"Parameters: {parameters}"]
        call = layout.head.format(name="tool_call_name") + "tool_call_arguments" + layout.tail
        lines += ["", "Always call tools in exactly this format:", CALLS_BEGIN + call + CALLS_END]
        lines += ["", "The arguments are JSON that fits the tool's parameters."]
        return "\n".join([*lines, "To make several calls, write one after the other."])

    return instructions


def _format(sign: str, head: str, layout: Layout) -> CallFormat:
    return CallFormat(
        sign=sign,
        openers=(CALLS_BEGIN, CALL_BEGIN),
        closer=CALLS_END,
        separators=(CALL_END, f"```{CALL_END}"),
        inner_markers=(SEPARATOR, CALL_END),
        reserved=True,
        layout=layout,
        head=regex.compile(rf"{head}\s*(?=\{{|{CALL_END})"),
        instructions=_instructions_for(layout),
    )


DEEPSEEK_V3 = _format(
    sign=f"(?s){SEPARATOR}.{{0,200}}```json",
    head=rf"function{SEPARATOR}(?P<name>{BARE_NAME})\s+(?:```(?:json)?)?",
    layout=Layout(
        head=f"{CALL_BEGIN}function{SEPARATOR}{{name}}\n```json\n",
        tail=f"\n```{CALL_END}",
        between="\n",
        end=CALLS_END,
    ),
)
DEEPSEEK_V31 = _format(
    sign=SEPARATOR,
    head=rf"(?P<name>{BARE_NAME})\s*{SEPARATOR}",
    layout=Layout(head=f"{CALL_BEGIN}{{name}}{SEPARATOR}", tail=CALL_END, end=CALLS_END),
)
