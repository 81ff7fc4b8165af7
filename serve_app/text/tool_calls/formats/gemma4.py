"""The format of Gemma 4. Nothing in a string is escaped.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import regex

from serve_app.text.history import thought_of
from serve_app.text.tool_calls.interface import BARE_NAME, CallFormat, Json, Layout

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'


def _with_preambles_as_thoughts(messages: list[Json]) -> list[Json]:
    """The template writes a message's content after its calls' results, and ends the turn there.

    So in the turn that the model is to go on with, such content joins the thought.
    """
    for message in reversed(messages):
        if message["role"] == "user":
            break
        if "tool_calls" in message and message["content"]:
            thought = "\n\n".join(filter(None, [thought_of(message), message["content"]]))
            message |= {"content": "", "reasoning": thought, "reasoning_content": thought}
    return messages


GEMMA4 = CallFormat(
    sign=r"<\|tool_call>",
    openers=(_OPENER,),
    closer=_CLOSER,
    inner_markers=(_QUOTE,),
    reserved=True,
    end_markers=("<turn|>", "<|tool_response>"),
    ends_thought=f"{_OPENER}call:",
    layout=Layout(head="call:{name}", tail=_CLOSER),
    head=regex.compile(rf"call:\s*(?P<name>{BARE_NAME})\s*(?=\{{)"),
    string_quote=_QUOTE,
    fit_history=_with_preambles_as_thoughts,
)
