"""The fields of OpenAI and vLLM that Stillup doesn't implement."""

from typing import Any

from contracts.errors import RequestError

_MISPLACED = "Give it in response_format or structured_outputs"
_NO_PLUGINS = "The sampler has no plug-ins"

# These would change the answer, so they get a 400 unless they ask for nothing.
REFUSED = {
    "audio": "Answers are text only",
    "chat_template": "Start the server with --chat-template",
    "ebnf": _MISPLACED,
    "ec_transfer_params": "There is no separate encoder",
    "grammar": _MISPLACED,
    "json_schema": _MISPLACED,
    "kv_transfer_params": "Prefill and decode are not served apart",
    "logits_processors": _NO_PLUGINS,
    "logprob_token_ids": "Use logprobs, with alternatives",
    "moderation": "There is no moderation model",
    "prompt_embeds": "Send text or token ids",
    "regex": _MISPLACED,
    "repetition_detection": "Use repetition_penalty and max_tokens",
    "return_weight_versions": "The weights never change",
    "schema": _MISPLACED,
    "structural_tag": "Use tools with strict: true",
    "suffix": "Write the model's fill-in-the-middle tokens into the prompt",
    "use_beam_search": "Use n to sample several answers",
    "vllm_xargs": _NO_PLUGINS,
    "watermarking": "Answers are not watermarked",
    "web_search_options": "Offer the model a search function in tools",
}

# These can't change an answer here, so they are ignored like any unknown field.
WITHOUT_EFFECT = frozenset(
    {
        # They label, bill, cache or speed up a request.
        *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options"),
        *("prompt_cache_retention", "safety_identifier", "service_tier", "session_id", "store"),
        *("stream_interval", "user"),
        # They tune beam search or routes that Stillup refuses or lacks.
        *("length_penalty", "mm_payload"),
        *("return_mm_kwargs", "return_token_offsets", "routed_experts_prompt_start"),
        # Text is always what the tokenizer's own decoder makes of the tokens.
        "spaces_between_special_tokens",
    }
)


def refuse_unsupported(fields: dict[str, Any], more: dict[str, str] | None = None) -> None:
    """`more` has a dialect's own such fields."""
    for name, way_out in (REFUSED | more if more else REFUSED).items():
        value = fields.get(name)
        # An empty object is how a client turns on web search with its defaults.
        if value or (name == "web_search_options" and value is not None):
            raise unsupported(name, way_out)
    # Ollama takes a schema or "json" under this name, and other servers take anything.
    if isinstance(value := fields.get("format"), dict) or value == "json":
        raise unsupported("format", _MISPLACED)


def unsupported(name: str, way_out: str) -> RequestError:
    message = f"{name} is not supported. {way_out}."
    return RequestError(message, param=name.partition(".")[0], code="unsupported_parameter")
