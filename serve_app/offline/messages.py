"""What a client and its host process send each other."""

from typing import Any, NamedTuple

from contracts.errors import RequestError


class Call(NamedTuple):
    number: int
    method: str  # of the ingress
    body: dict[str, Any]


class Cancellation(NamedTuple):
    numbers: list[int]


class Result(NamedTuple):
    number: int
    value: Any | RequestError
