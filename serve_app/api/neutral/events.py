"""What a request's answer is made of, whichever dialect will write it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from contracts.requests import Score

# "tool_calls" is a stop after at least one call.
FinishReason = Literal["stop", "length", "tool_calls"]


class CallDelta(NamedTuple):
    """A tool call began or grew. Only a call's first delta has its id and name."""

    number: int  # among its choice's calls
    id: str | None
    name: str | None
    arguments: str  # more of a JSON object's text


@dataclass(slots=True)
class Delta:
    """What one choice gained since it was last read: reasoning, then content, then calls."""

    index: int  # of the choice
    first: bool
    tokens: list[int]
    scores: list[Score]
    content: str
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None  # the request's stop string or token that ended it
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()

    def extend(self, later: "Delta") -> None:
        self.tokens += later.tokens
        self.scores += later.scores
        self.content += later.content
        self.reasoning += later.reasoning
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        calls = list(self.calls)
        for call in later.calls:
            if call.id is None:
                calls[-1] = calls[-1]._replace(arguments=calls[-1].arguments + call.arguments)
            else:
                calls.append(call)
        self.calls = calls


class Usage(NamedTuple):
    prompt_tokens: int  # cached ones too
    cached_tokens: int
    answer_tokens: int


def joined(deltas: list[Delta]) -> list[Delta]:
    """Each choice's whole answer as one delta, in the order of the choices."""
    totals: dict[int, Delta] = {}
    for delta in deltas:
        if delta.index in totals:
            totals[delta.index].extend(delta)
        else:
            totals[delta.index] = delta
    return [totals[index] for index in sorted(totals)]
