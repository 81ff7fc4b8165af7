"""The format of GLM-4.5 and later. From 4.7 on, it has no line breaks.

<tool_call>weather
<arg_key>city</arg_key>
<arg_value>Oslo</arg_value>
</tool_call>
"""

from dataclasses import replace

import regex

from serve_app.text.tool_calls.interface import BARE_NAME, CallFormat, Layout, Tags

_NEXT_TAG = "<arg_key>|</tool_call>"

_TAGS = Tags(
    head=regex.compile(rf"({BARE_NAME})\s*(?={_NEXT_TAG}|\{{)"),
    key=regex.compile(r"<arg_key>([^<>]{1,256})</arg_key>\s*<arg_value>"),
    value_closer="</arg_value>",
    # Values aren't escaped, so a closing tag counts only if the call goes on properly after it.
    value_end=regex.compile(rf"</arg_value>\s*(?={_NEXT_TAG})"),
    call_closer="</tool_call>",
    layout=("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
)
_FREE = CallFormat(
    sign="<arg_key>",
    openers=("<tool_call>",),
    closer="</tool_call>",
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    layout=Layout(head="{name}\n", tail="</tool_call>", optional_newlines=True),
    tags=_TAGS,
)
GLM = replace(_FREE, under_grammar=replace(_FREE, tags=replace(_TAGS, constrained=True)))
