"""Request bodies: OpenAI's fields, and the extras of vLLM that clients rely on."""

from typing import Annotated, Any, Literal, Self, TypeVar

import orjson
from pydantic import (
    AfterValidator,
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

MAX_CHOICES = 1024
MAX_VALUES = 2**22  # in a body's JSON: parsing holds up every stream, and objects take memory

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]
Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, AfterValidator(lambda value: min(max(value, -100.0), 100.0))]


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


class NamedSchema(Fields):
    json_schema: dict[str, Any] | bool = Field(default=True, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class GenerationBody(Fields):
    """Sampling fields that are None take the model's default."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=1e4)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    logit_bias: Annotated[dict[Count, Bias], Field(max_length=4096)] = {}
    min_tokens: Count = 0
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
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | TokenIds], Field(max_length=MAX_CHOICES, fail_fast=True)]
    max_tokens: Count | None = 16
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Count | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]


class Function(Fields):
    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Fields):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, arguments: Any) -> Any:
        """Clients send JSON text, and templates expect an object."""
        return orjson.loads(arguments or "{}") if isinstance(arguments, str) else arguments


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # templates may read `name` and the like

    role: Literal[
        "system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"
    ]
    content: str = ""
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []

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
        # Templates ask whether the key is there, not whether the list is empty.
        fields = self.model_dump(exclude=None if self.tool_calls else {"tool_calls"})
        return fields | {"role": "system" if self.role == "developer" else self.role}


class Conversation(Fields):
    """What a chat template is given."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=1024, fail_fast=True)] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class TokenizeBody(Fields):
    """With `messages` in place of `prompt`, it is a `Conversation`."""

    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Fields):
    tokens: TokenIds


Body = TypeVar("Body", bound=Fields)


async def read_json(request: Request, max_bytes: int) -> Any:
    data, values = bytearray(), 0
    async for piece in request.stream():
        data += piece
        values += piece.count(b",") + piece.count(b"[") + piece.count(b"{")
        if len(data) > max_bytes:
            raise RequestError(f"The body is larger than {max_bytes} bytes.", 413)
        if values > MAX_VALUES:
            raise RequestError(f"The body has more than {MAX_VALUES} values.", 413)
    try:
        return orjson.loads(data.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None


def validated(form: type[Body], fields: Any) -> Body:
    try:
        return form.model_validate(fields)
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest says most.
        problem = max(error.errors(include_input=False), key=lambda found: len(found["loc"]))
        path = [str(step) for step in problem["loc"] if step != "str" and "[" not in str(step)]
        message = f"{'.'.join(path)[:200] or 'The body'}: {problem['msg']}"
        raise RequestError(message, param=path[0] if path else None) from None
