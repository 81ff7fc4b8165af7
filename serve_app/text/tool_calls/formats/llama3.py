"""The JSON format of Llama 3.1 and later. The model usually leaves out the opener.

<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from serve_app.text.tool_calls.interface import CallFormat

LLAMA3 = CallFormat(
    sign=r"<\|python_tag\|>|ipython",
    openers=("<|python_tag|>",),
    arguments_key="parameters",
    unmarked=True,
)
