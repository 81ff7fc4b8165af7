"""The format of Qwen3-Coder and Qwen3.5. They sometimes leave out `<tool_call>` or `</parameter>`.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from dataclasses import replace

import regex

from serve_app.text.tool_calls.interface import CallFormat, Layout, Tags

_NAME = r"([^<>\n]{1,256})"
_VALUE_END = "\n</parameter>"
# Values aren't escaped, so a closing tag counts only if the call goes on properly after it.
_CLOSED = r"\n?</parameter>\s*(?=<parameter=|</function>|</tool_call>)"
_LEFT_OPEN = rf"\n(?=<parameter={_NAME}>\n|</function>\s*</tool_call>)"

_TAGS = Tags(
    head=regex.compile(f"<function={_NAME}>"),
    key=regex.compile(f"<parameter={_NAME}>"),
    value_padding="\n",
    value_closer="</parameter>",
    value_end=regex.compile(f"{_CLOSED}|{_LEFT_OPEN}"),
    call_closer="</function>",
    layout=("<parameter=", ">\n", _VALUE_END),
    head_opens_calls=True,
)
# A grammar allows none of those slips, and ends a value at its first closing tag.
_CONSTRAINED_TAGS = replace(
    _TAGS, value_end=regex.compile(_VALUE_END), head_opens_calls=False, constrained=True
)
_FREE = CallFormat(
    sign="<parameter=",
    openers=("<tool_call>",),
    closer="</tool_call>",
    separators=("</function>",),
    ends_thought="<tool_call>\n<function=",
    layout=Layout(head="\n<function={name}>\n", tail="</function>\n</tool_call>"),
    tags=_TAGS,
)
QWEN3_CODER = replace(_FREE, under_grammar=replace(_FREE, tags=_CONSTRAINED_TAGS))
