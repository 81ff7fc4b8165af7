"""The order in which waiting requests are considered for admission."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from itertools import zip_longest

from scheduling.request_state import Request

Line = OrderedDict[int, Request]  # one tenant's requests of one priority, by their ids


class WaitingQueue:
    """The lowest priority value goes first. Among equals, tenants take turns at their oldest."""

    def __init__(self) -> None:
        self._by_id: dict[int, Request] = {}
        self._priorities: list[int] = []  # those that some request has, sorted
        self._lines: dict[int, OrderedDict[str, Line]] = {}  # by priority, then by tenant

    def __len__(self) -> int:
        return len(self._by_id)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._by_id

    def __getitem__(self, request_id: int) -> Request:
        return self._by_id[request_id]

    def values(self) -> Iterator[Request]:
        for priority in self._priorities:
            for turn in zip_longest(*(line.values() for line in self._lines[priority].values())):
                yield from filter(None, turn)

    def append(self, request: Request) -> None:
        submission = request.submission
        if submission.priority not in self._lines:
            bisect.insort(self._priorities, submission.priority)
            self._lines[submission.priority] = OrderedDict()
        line = self._lines[submission.priority].setdefault(submission.tenant, OrderedDict())
        self._by_id[submission.id] = line[submission.id] = request

    def prepend(self, request: Request) -> None:
        """Put it before all others of its priority."""
        self.append(request)
        submission = request.submission
        lines = self._lines[submission.priority]
        lines.move_to_end(submission.tenant, last=False)
        lines[submission.tenant].move_to_end(submission.id, last=False)

    def take(self, request: Request) -> None:
        """Remove a request that starts. That was its tenant's turn."""
        submission = request.submission
        self._lines[submission.priority].move_to_end(submission.tenant)
        self.discard(submission.id)

    def discard(self, request_id: int) -> None:
        if request_id not in self._by_id:
            return
        submission = self._by_id.pop(request_id).submission
        lines = self._lines[submission.priority]
        del lines[submission.tenant][request_id]
        if not lines[submission.tenant]:
            del lines[submission.tenant]
        if not lines:
            del self._lines[submission.priority]
            del self._priorities[bisect.bisect_left(self._priorities, submission.priority)]
