"""How long a request lets the model think."""

from array import array

from contracts.errors import RequestError
from contracts.requests import ThoughtBudget
from serve_app.api.neutral.requests import ChatRequest, GenerationRequest
from serve_app.api.unsupported import unsupported
from serve_app.text.model_text import Text

# For templates that know no levels of effort. Higher levels have no limit.
_TOKENS_FOR_EFFORT = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}
_ENDING_TOKENS = 4  # the opener, and a label or some whitespace after it


def thought_tokens(body: GenerationRequest, text: Text) -> int | None:
    """The most tokens that a thought may have, if there is a limit."""
    if body.thinking_token_budget >= 0:
        return body.thinking_token_budget
    effort = body.reasoning_effort if isinstance(body, ChatRequest) else None
    if effort and (effort == "none" or "reasoning_effort" not in text.template_text):
        return _TOKENS_FOR_EFFORT.get(effort)
    return None


def thought_budget(body: GenerationRequest, text: Text, already_open: bool) -> ThoughtBudget | None:
    tokens, markers = thought_tokens(body, text), text.vocabulary.thought_tokens
    if tokens is None:
        return None
    if markers:
        return ThoughtBudget(tokens, *markers, already_open)
    (opener, closer), template = text.thought_format.markers, text.template_text
    reason = f"This model has no {opener} and {closer} tokens by which to end a thought"
    if body.thinking_token_budget >= 0:
        raise unsupported("thinking_token_budget", reason)
    # A model that doesn't think keeps within any effort.
    if opener in template and not ("reasoning_effort" in template or "thinking" in template):
        raise unsupported("reasoning_effort", reason)
    return None


def completion_budget(
    body: GenerationRequest, text: Text, prompts: list[array]
) -> ThoughtBudget | None:
    """A completion has no template, so its prompts' own last tokens may open the thought."""
    budget = thought_budget(body, text, already_open=False)
    if budget is None:
        return None
    endings = [text.decode(prompt[-_ENDING_TOKENS:].tolist()) for prompt in prompts]
    opened = set(map(text.thought_format.ends_with_opener, endings))
    if len(opened) > 1:
        message = "thinking_token_budget needs all of the prompts to open a thought, or none."
        raise RequestError(message, param="thinking_token_budget")
    return budget._replace(already_open=opened.pop())
