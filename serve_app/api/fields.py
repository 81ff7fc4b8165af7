"""What every JSON object in a request has in common."""

from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from contracts.errors import RequestError

Json = dict[str, Any]

_MOST_FIELDS = 512
_TEXT_TYPES = ("str", "constrained-str")  # as pydantic names them among the steps to a field


class Fields(BaseModel):
    """Unknown fields are ignored, and `null` means absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MOST_FIELDS:
            raise ValueError(f"it has {len(data)} fields, and the limit is {_MOST_FIELDS}")
        return {name: value for name, value in data.items() if value is not None}


Body = TypeVar("Body", bound=Fields)


def checked(form: type[Body], fields: Any) -> Body:
    """The fields in that form, or a 400 that names the one at fault."""
    try:
        return form.model_validate(fields)
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest says most.
        problem = max(error.errors(include_input=False), key=lambda found: len(found["loc"]))
        steps = map(str, problem["loc"])
        path = [step for step in steps if step not in _TEXT_TYPES and "[" not in step]
        reason = problem["msg"].removeprefix("Value error, ")
        message = f"{'.'.join(path)[:200] or 'The body'}: {reason}"
        raise RequestError(message, param=path[0] if path else None) from None


def refuse_deep_nesting(fields: Any, param: str | None = None) -> None:
    """orjson reads JSON that is too deep for Python to print or pickle, but doesn't write it."""
    try:
        orjson.dumps(fields)
    except orjson.JSONEncodeError:
        raise RequestError("The body is nested too deep.", param=param) from None


def at_most(limit: int) -> BeforeValidator:
    """A limit on a list or object that is checked before any of its items is looked at.

    Put it last in `Annotated`, since the last validator runs first.
    """

    def check(value: Any) -> Any:
        if isinstance(value, list | tuple | dict) and len(value) > limit:
            raise ValueError(f"it has {len(value)} items, and the limit is {limit}")
        return value

    return BeforeValidator(check)
