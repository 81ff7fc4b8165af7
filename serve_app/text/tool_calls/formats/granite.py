"""The format of Granite 3. Some of the models spell the opener without bars, or leave it out.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]
"""

from dataclasses import replace

from serve_app.text.tool_calls.interface import CallFormat

_MARKED = CallFormat(sign=r"<\|tool_call\|>", openers=("<|tool_call|>", "<tool_call>"), listed=True)
GRANITE = replace(_MARKED, unmarked=True, under_grammar=_MARKED)
