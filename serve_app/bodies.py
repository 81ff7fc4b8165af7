"""Request bodies: OpenAI's fields, and the extras of vLLM that clients rely on."""

from typing import Annotated, Any, Literal, Self, TypeVar

import orjson
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)
from starlette.requests import Request

from contracts.errors import RequestError

MAX_BODY_BYTES = 64 * 2**20
MAX_CHOICES = 1024

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]


def _stop_list(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


class Fields(BaseModel):
    """Unknown fields are ignored, and `null` means absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Fields):
    """Sampling fields that are None take the model's default."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=1e4)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        Field(max_length=256),
        BeforeValidator(_stop_list),
    ] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=1024)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    cache_salt: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | TokenIds], Field(max_length=MAX_CHOICES, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = 16
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # templates may read `name` and the like

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type", "text") if isinstance(part, dict) else None
            if kind != "text":
                raise ValueError(f"only text parts are supported, not {kind or 'this part'}")
            if not isinstance(part.get("text"), str):
                raise ValueError("a text part needs a string under `text`")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        return self.model_dump() | {"role": "system" if self.role == "developer" else self.role}


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


Body = TypeVar("Body", bound=Fields)


async def read_body(request: Request, form: type[Body]) -> Body:
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise RequestError(f"The body is larger than {MAX_BODY_BYTES} bytes.", 413)
    try:
        return form.model_validate(orjson.loads(data.removeprefix(b"\xef\xbb\xbf")))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest says most.
        problem = max(error.errors(include_input=False), key=lambda found: len(found["loc"]))
        path = [str(step) for step in problem["loc"] if step != "str" and "[" not in str(step)]
        message = f"{'.'.join(path) or 'The body'}: {problem['msg']}"
        raise RequestError(message, param=path[0] if path else None) from None
