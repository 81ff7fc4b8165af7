"""The format of Hermes, Qwen2.5 and Qwen3.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

import json

from serve_app.text.tool_calls.interface import CallFormat, Json

_INSTRUCTIONS = """\
# Tools

You may call functions to help the user. Their signatures are between <tools></tools> tags:
<tools>
{signatures}
</tools>

To call one, write a JSON object with its name and arguments between <tool_call></tool_call> tags:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def _instructions(tools: list[Json]) -> str:
    signatures = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return _INSTRUCTIONS.format(signatures=signatures)


HERMES = CallFormat(
    sign="<tool_call>", openers=("<tool_call>",), closer="</tool_call>", instructions=_instructions
)
