"""What an ingress sends an encoder, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Text or token ids to embed, or a query and a document to score.
Input = str | list[int] | tuple[str, str]


@dataclass(frozen=True)
class Job:
    inputs: list[Input]  # all of one kind
    truncate_to: int | None = None  # tokens, or -1 for the model's limit. None refuses a long one.
    first: int = 0  # the number of its first input in the request


class Encoded(NamedTuple):
    values: np.ndarray  # float32: [inputs, dimensions], or for pairs [inputs]
    tokens: int
    version: str  # of the model
