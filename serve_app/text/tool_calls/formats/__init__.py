"""A file for each family's format of tool calls, and the choice among them."""

import re

from serve_app.text.tool_calls.formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V31
from serve_app.text.tool_calls.formats.gemma4 import GEMMA4
from serve_app.text.tool_calls.formats.glm import GLM
from serve_app.text.tool_calls.formats.granite import GRANITE
from serve_app.text.tool_calls.formats.harmony import HARMONY
from serve_app.text.tool_calls.formats.hermes import HERMES
from serve_app.text.tool_calls.formats.kimi_k2 import KIMI_K2
from serve_app.text.tool_calls.formats.llama3 import LLAMA3
from serve_app.text.tool_calls.formats.mistral import MISTRAL
from serve_app.text.tool_calls.formats.qwen3_coder import QWEN3_CODER
from serve_app.text.tool_calls.interface import CallFormat

# By vLLM's names for their parsers. The first format whose sign is in a template is taken, so
# Hermes comes after the others that use `<tool_call>`, and DeepSeek V3.1 after V3.
FORMATS = {
    "openai": HARMONY,
    "gemma4": GEMMA4,
    "kimi_k2": KIMI_K2,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "qwen3_coder": QWEN3_CODER,
    "qwen3_xml": QWEN3_CODER,
    "glm45": GLM,
    "glm47": GLM,
    "granite": GRANITE,
    "hermes": HERMES,
    "mistral": MISTRAL,
    "llama3_json": LLAMA3,
}


def call_format(parser: str, template: str) -> CallFormat:
    """The format that `--tool-call-parser` names, or else the one that the template teaches."""
    if parser in FORMATS:
        return FORMATS[parser]
    for form in FORMATS.values():
        if re.search(form.sign, template):
            return form
    return HERMES
