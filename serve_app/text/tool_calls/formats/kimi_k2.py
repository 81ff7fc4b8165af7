"""The format of Kimi K2, which has no line breaks. A call's id is the only place for its name.

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|>
<|tool_calls_section_end|>
"""

import regex

from serve_app.text.tool_calls.interface import BARE_NAME, CallFormat, Json, Layout

_SECTION_BEGIN, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL_BEGIN, _CALL_END = "<|tool_call_begin|>", "<|tool_call_end|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"
# Without its number, the text is too likely to be repeated to serve as an id.
_ID_OR_NAME = rf"(?P<id>(?:functions\.)?(?P<name>{BARE_NAME}):\d+)"
_ID_OR_NAME += rf"|(?:functions\.)?(?P<name>{BARE_NAME})"


def _with_own_ids(messages: list[Json]) -> list[Json]:
    """The model copies the form of the ids that it is shown, so one from elsewhere is replaced."""
    own_ids: dict[str, str] = {}
    number = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            given, stem = call["id"], f"functions.{call['function']['name']}:"
            if not (given.startswith(stem) and given.removeprefix(stem).isdecimal()):
                call["id"] = f"{stem}{number}"
            own_ids[given] = call["id"]
            number += 1
        answered = str(message.get("tool_call_id", ""))
        if message["role"] == "tool" and answered in own_ids:
            message["tool_call_id"] = own_ids[answered]
    return messages


KIMI_K2 = CallFormat(
    sign=r"<\|tool_calls_section_begin\|>|<\|im_system\|>tool_declare",
    openers=(_SECTION_BEGIN, _CALL_BEGIN),
    closer=_SECTION_END,
    separators=(_CALL_END,),
    inner_markers=(_ARGUMENTS, _CALL_END),
    reserved=True,
    ends_thought=_SECTION_BEGIN,
    layout=Layout(
        head=f"{_CALL_BEGIN}functions.{{name}}:{{number}}{_ARGUMENTS}",
        tail=_CALL_END,
        end=_SECTION_END,
    ),
    head=regex.compile(
        rf"(?:{_ID_OR_NAME})\s*{regex.escape(_ARGUMENTS)}\s*(?=\{{|{regex.escape(_CALL_END)})"
    ),
    fit_history=_with_own_ids,
)
