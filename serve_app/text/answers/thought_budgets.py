"""How long a request lets the model think."""

from array import array

from contracts.errors import RequestError
from contracts.requests import ThoughtBudget
from serve_app.api.neutral.requests import ChatRequest, GenerationRequest
from serve_app.api.unsupported import unsupported
from serve_app.text.model_text import THOUGHT_OPENER, Text

# For templates that know no levels of effort. Higher levels have no limit.
_TOKENS_FOR_EFFORT = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}
_ENDING_TOKENS = 4  # the opener, and some whitespace after it
_NO_TOKENS = "This model has no <think> and </think> tokens by which to end a thought"


def thought_budget(body: GenerationRequest, text: Text, already_open: bool) -> ThoughtBudget | None:
    tokens = body.thinking_token_budget if body.thinking_token_budget >= 0 else None
    effort = body.reasoning_effort if isinstance(body, ChatRequest) else None
    markers, template = text.vocabulary.thought_tokens, text.template_text
    if markers is None:
        if tokens is not None:
            raise unsupported("thinking_token_budget", _NO_TOKENS)
        # A model that doesn't think keeps within any effort.
        has_setting = "reasoning_effort" in template or "thinking" in template
        if effort in _TOKENS_FOR_EFFORT and THOUGHT_OPENER in template and not has_setting:
            raise unsupported("reasoning_effort", _NO_TOKENS)
        return None
    if tokens is None and effort and (effort == "none" or "reasoning_effort" not in template):
        tokens = _TOKENS_FOR_EFFORT.get(effort)
    return None if tokens is None else ThoughtBudget(tokens, *markers, already_open)


def completion_budget(
    body: GenerationRequest, text: Text, prompts: list[array]
) -> ThoughtBudget | None:
    """A completion has no template, so its prompts' own last tokens may open the thought."""
    budget = thought_budget(body, text, already_open=False)
    if budget is None:
        return None
    endings = [text.decode(prompt[-_ENDING_TOKENS:].tolist()).rstrip() for prompt in prompts]
    opened = {ending.endswith(THOUGHT_OPENER) for ending in endings}
    if len(opened) > 1:
        message = "thinking_token_budget needs all of the prompts to open a thought, or none."
        raise RequestError(message, param="thinking_token_budget")
    return budget._replace(already_open=opened.pop())
