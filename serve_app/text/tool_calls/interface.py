"""How a format of tool calls is described. The readers and the grammars work from this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import regex

Json = dict[str, Any]

# A function's name, where a format writes it without quotes.
BARE_NAME = r"[^\s<>{}\[\]]{1,256}"


class Layout(NamedTuple):
    """The text that a model is trained to write after the opener, for a grammar to hold it to."""

    head: str  # before the arguments, with places for the {name} and perhaps the call's {number}
    tail: str = ""  # after the arguments
    # Some formats have one opener for all calls, this between them, and an end after the last.
    between: str = ""
    end: str = ""
    optional_newlines: bool = False


@dataclass(frozen=True)
class Tags:
    """The syntax of calls that put each argument between tags, where others write JSON.

    Each pattern must end in fixed text, so that more of the answer can't change a match.
    """

    head: regex.Pattern  # its group is the function's name
    key: regex.Pattern  # all that comes before a value; its group is the argument's name
    value_closer: str
    value_end: regex.Pattern  # `value_closer`, where it isn't just a part of the value
    call_closer: str
    # For a grammar: the text before a key, that between it and the value, and the value's end.
    # A line break follows.
    layout: tuple[str, str, str]
    value_padding: str = ""  # what may come before a value without being a part of it
    head_opens_calls: bool = False  # the head of a known function is a call without an opener
    constrained: bool = False  # a grammar has chosen which values are bare text and which JSON


@dataclass(frozen=True)
class CallFormat:
    """Without a `layout`, a call is a JSON object with a name and arguments."""

    sign: str  # a chat template in which this pattern is found teaches this format
    openers: tuple[str, ...]  # the first is the usual one
    closer: str | None = None
    separators: tuple[str, ...] = ()  # other text that may stand between calls
    inner_markers: tuple[str, ...] = ()  # other parts of a call that may be special tokens
    reserved: bool = False  # its markers are never text, even if the tokenizer says that they are
    end_markers: tuple[str, ...] = ()  # tokens that end an answer, listed in its config or not
    ends_thought: str | None = None  # this begins a call even in a thought that was left open

    listed: bool = False  # the calls after an opener may be in a JSON list
    arguments_key: str = "arguments"
    unmarked: bool = False  # an answer may begin with a call and no opener

    layout: Layout | None = None
    # All that stands between an opener and the arguments, with the groups `name` and perhaps `id`.
    # It must end in fixed text, so that more of the answer can't change a match.
    head: regex.Pattern | None = None
    tags: Tags | None = None
    string_quote: str | None = None  # arguments are like JSON, with bare keys and this for a quote
    # The format to use instead while a grammar holds calls to their schemas, if this one takes
    # more for a call than the grammar covers.
    under_grammar: "CallFormat | None" = None

    # These fit a request to the family's chat template.
    instructions: Callable[[list[Json]], str] | None = None  # if it has no place for tools
    fit_tool: Callable[[Json], Json] = dict
    fit_history: Callable[[list[Json]], list[Json]] = list
    efforts: Mapping[str, str] = field(default_factory=dict)  # for levels that it doesn't know

    @property
    def delimiters(self) -> tuple[str, ...]:
        """All that stands around and between calls."""
        return (*self.openers, *filter(None, [self.closer]), *self.separators)

    @property
    def markers(self) -> tuple[str, ...]:
        """All that a reader must be shown, even if the tokenizer has them as special tokens."""
        return (*self.openers, *filter(None, [self.closer]), *self.inner_markers)
