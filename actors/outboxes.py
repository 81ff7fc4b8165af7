"""What a scheduler keeps for each of the ingresses that share it."""

import asyncio
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from contracts.requests import Progress, Submission

_NEWS_SECONDS = 0.1  # the longest that an idle ingress goes without hearing of the others' work
_MAX_PREFIXES = 4096  # A frozen ingress collects none.


@dataclass
class Outbox:
    last_batch: int = 0
    requests: dict[int, str] = field(default_factory=dict)  # each open one's tenant, by its id
    by_tenant: Counter[str] = field(default_factory=Counter)  # how many those are
    progress: list[Progress] = field(default_factory=list)
    delivered: int = 0  # entries that have left `progress`
    # The routing keys of the prompts that other ingresses have sent.
    prefixes: deque[array] = field(default_factory=partial(deque, maxlen=_MAX_PREFIXES))
    filled: asyncio.Event = field(default_factory=asyncio.Event)

    def acknowledge(self, received: int) -> None:
        if received > self.delivered:  # A call that the ingress gave up on may arrive late.
            del self.progress[: received - self.delivered]
            self.delivered = received

    async def wait(self) -> None:
        if not self.progress:
            await self.filled.wait()


class Outboxes:
    def __init__(self) -> None:
        self._by_ingress: defaultdict[str, Outbox] = defaultdict(Outbox)
        self._by_request: dict[int, Outbox] = {}
        self.dropped: set[str] = set()  # dead ingresses, whose last calls may still arrive
        self._news: asyncio.TimerHandle | None = None

    def __getitem__(self, ingress: str) -> Outbox:
        return self._by_ingress[ingress]

    def open(
        self, outbox: Outbox, submissions: Iterable[Submission], prefixes: Sequence[array]
    ) -> None:
        for submission in submissions:
            outbox.requests[submission.id] = submission.tenant
            outbox.by_tenant[submission.tenant] += 1
            self._by_request[submission.id] = outbox
        for other in self._by_ingress.values():
            if other is not outbox:
                other.prefixes += prefixes
        self._announce()

    def close(self, request_id: int) -> None:
        if outbox := self._by_request.pop(request_id, None):
            outbox.by_tenant[outbox.requests.pop(request_id)] -= 1
            self._announce()

    def send(self, progress: list[Progress]) -> None:
        for entry in progress:
            if outbox := self._by_request.get(entry.id):
                outbox.progress.append(entry)
                outbox.filled.set()
            if entry.finish:
                self.close(entry.id)

    def drop(self, ingress: str) -> list[int]:
        """Forget a dead ingress. Returns the requests that it leaves behind."""
        self.dropped.add(ingress)
        outbox = self._by_ingress.pop(ingress, Outbox())
        outbox.filled.set()
        return list(outbox.requests)

    def open_elsewhere(self, outbox: Outbox) -> Counter[str]:
        others = (other.by_tenant for other in self._by_ingress.values() if other is not outbox)
        return sum(others, Counter())

    def _announce(self) -> None:
        """Each ingress routes by the load and the prefixes of all, so it is woken to hear them."""
        if self._news is None and (len(self._by_ingress) > 1 or self.dropped):
            self._news = asyncio.get_running_loop().call_later(_NEWS_SECONDS, self._wake_all)

    def _wake_all(self) -> None:
        self._news = None
        for outbox in self._by_ingress.values():
            outbox.filled.set()
