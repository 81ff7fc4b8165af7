"""Anthropic's form of an error."""

from contracts.errors import PromptTooLongError, RequestError
from serve_app.api.fields import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_object(error: RequestError) -> Json:
    message = error.message
    if isinstance(error, PromptTooLongError):
        # Claude Code knows by these words that it must shorten the conversation, and by how much.
        message = f"prompt is too long: {error.tokens} tokens > {error.most_tokens} maximum"
    kind = _TYPES.get(error.status, "invalid_request_error")
    described: Json = {"type": kind, "message": message}
    if error.param == "thread":  # By this code, the SDK's tool runner goes on without one.
        described["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": described}
