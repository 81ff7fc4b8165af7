"""The bodies of the routes for embeddings, reranking and scoring."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from serve_app.api.fields import Fields, at_most
from serve_app.api.neutral.requests import TokenIds
from serve_app.api.unsupported import unsupported
from serve_app.embeddings.jobs import Input

MAX_INPUTS = 2048  # as OpenAI's

_AS_SAVED = "The model's own files decide that"
_IN_THE_TEXT = "Write the model's prefix or instruction into the text"
_TRUNCATION = "Use truncate_prompt_tokens"
# Fields of vLLM's that would change the answer.
_REFUSED = {
    "activation": _AS_SAVED,
    "chat_template_kwargs": _AS_SAVED,
    "input_type": _IN_THE_TEXT,
    "instruction": _IN_THE_TEXT,
    "max_tokens_per_doc": _TRUNCATION,
    "max_tokens_per_query": _TRUNCATION,
    "messages": "Send text",
    "normalize": _AS_SAVED,
    "use_activation": _AS_SAVED,
}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _text_of(document: Any) -> Any:
    """Cohere's and Jina's clients may wrap it."""
    return (
        document["text"] if isinstance(document, dict) and list(document) == ["text"] else document
    )


Text = Annotated[str, Field(max_length=2**22)]
Documents = Annotated[
    list[Annotated[Text, BeforeValidator(_text_of)]],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_listed),
    at_most(MAX_INPUTS),
]


class EncodingBody(Fields):
    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1 is what fits
    truncation_side: Literal["right"] = "right"
    add_special_tokens: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, way_out in _REFUSED.items():
            value = fields.get(name) if isinstance(fields, dict) else None
            # 0 and an empty value ask for nothing, but false turns off a step of the model's.
            if value or value is False:
                raise unsupported(name, way_out)
        return fields


class EmbeddingBody(EncodingBody):
    input: Annotated[
        list[Text | Annotated[TokenIds, Field(min_length=1)]],
        Field(min_length=1, fail_fast=True),
        at_most(MAX_INPUTS),
    ]
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"

    @field_validator("input", mode="before")
    @classmethod
    def _as_list_of_inputs(cls, given: Any) -> Any:
        is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
        return [given] if is_one else given

    @field_validator("input")
    @classmethod
    def _of_one_kind(cls, inputs: list[Any]) -> list[Any]:
        if len(set(map(type, inputs))) > 1:
            raise ValueError("it must be all text or all token ids")
        return inputs


class RerankBody(EncodingBody):
    query: Text
    documents: Documents
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all
    return_documents: bool = True

    @property
    def pairs(self) -> list[Input]:
        return [(self.query, document) for document in self.documents]


class ScoreBody(EncodingBody):
    queries: Annotated[
        Documents, Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    ]
    documents: Annotated[
        Documents, Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))
    ]

    @model_validator(mode="after")
    def _can_be_paired(self) -> Self:
        if len(self.queries) not in (1, len(self.documents)):
            raise ValueError("it needs one query, or as many queries as documents")
        return self

    @property
    def pairs(self) -> list[Input]:
        queries = self.queries * len(self.documents) if len(self.queries) == 1 else self.queries
        return list(zip(queries, self.documents, strict=True))
