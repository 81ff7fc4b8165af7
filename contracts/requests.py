"""What the ingress and the scheduler say to each other."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from contracts.images import Image
from contracts.speculation import DraftCounts

# "fault": the request brought workers down while it ran alone.
# "stuck": its grammar ran into one of llguidance's limits, or its constraints left no token.
# "nan": the model gave logits that are not numbers.
# "adapter": its adapter couldn't be brought to the GPUs.
Finish = Literal["stop", "length", "fault", "stuck", "nan", "adapter"]

DEFAULT_TENANT = "default"  # that of every request whose API key has no name


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What a worker needs to know of the tokenizer to follow grammars."""

    tokenizer_json: str
    size: int  # the model's, or the tokenizer's if that is larger
    end_tokens: list[int] | None
    thought_tokens: tuple[int, int] | None  # <think> and </think>


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str  # in llguidance's form
    # A thought before the answer is not held to the grammar.
    thought: Literal["none", "allowed", "open"] = "none"
    call_opener: int | None = None  # this token ends a thought too, and is the grammar's first


class ThoughtBudget(NamedTuple):
    """Once the thought that opens an answer has this many tokens, its closer is forced."""

    tokens: int
    opener: int
    closer: int
    already_open: bool  # by the prompt
    call_opener: int | None = None  # this token ends the thought too


class Penalties(NamedTuple):
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a request's next token is drawn. The noise depends on seed and position alone."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0
    seed: int = 0
    penalties: Penalties | None = None
    bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    grammar: Grammar | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to score beside the chosen one
    prompt_logprobs: int = 0  # the least such number for the prompt's tokens, if they are scored
    allowed_tokens: tuple[int, ...] = ()  # empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the answer may not contain
    thought_budget: ThoughtBudget | None = None

    @property
    def is_masked(self) -> bool:
        return bool(self.grammar or self.allowed_tokens or self.bad_words or self.thought_budget)


@dataclass(frozen=True, slots=True)
class Adapter:
    """One version of a LoRA adapter. It lasts as long as any request has it, whatever its files."""

    name: str
    digest: bytes  # of its contents, by which engines know it
    weights: Any  # an `AdapterWeights` in Ray's object store


@dataclass(frozen=True, slots=True)
class Submission:
    """A request, new or resumed: everything that a scheduler needs to carry it on."""

    id: int
    prompt: array
    max_length: int  # of prompt and answer together
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    cache_salt: bytes = b""
    answer: array = field(default_factory=lambda: array("i"))
    images: tuple[Image, ...] = ()  # in order. Some token of the prompt follows the last.
    scores_prompt: bool = False
    has_siblings: bool = False  # other choices for the same prompt, with which it shares KV
    sparse: bool = False  # whether its prompt's attention is
    priority: int = 0  # a lower value is more urgent
    tenant: str = DEFAULT_TENANT
    adapter: Adapter | None = None

    @property
    def prefix_salt(self) -> bytes:
        """What all of its KV depends on. A client's salt is UTF-8, so can't pass for a digest."""
        return b"\xfe" + self.adapter.digest + self.cache_salt if self.adapter else self.cache_salt


class Score(NamedTuple):
    """Log-probabilities under the model itself, before penalties, grammar and temperature."""

    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]
    rank: int = 1  # of the chosen token; the likeliest has 1


class PromptReport(NamedTuple):
    """What is known of a prompt once it has been computed."""

    cached_tokens: int
    queued_seconds: float
    scores: list[Score]  # of each token but the first, if they were asked for


class Progress(NamedTuple):
    """One new token of a request's answer, or its end without one."""

    id: int
    position: int  # in the answer
    token: int | None
    finish: Finish | None
    score: Score | None
    prompt_report: PromptReport | None  # at position 0


class Collected(NamedTuple):
    """The scheduler's reply to an ingress's long poll."""

    received: int  # how many entries of progress the ingress has had, with these
    columns: list[tuple[Any, ...]]  # of `Progress`: Ray is slow to serialize many small objects
    # These two and `drafts` go to the first ingress to ask, whose metrics outlive the scheduler.
    preemptions: int
    step_sizes: list[int]
    open_elsewhere: Counter[str]  # requests of other ingresses, by tenant
    prefixes: list[array]  # the routing keys of their latest prompts
    drafts: DraftCounts | None = None
