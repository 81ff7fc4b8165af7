"""One engine as an ingress sees it: what it has reported, and how well it takes requests."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from ray.exceptions import RayError

from actors.base import log
from contracts.cache_kinds import Capacity
from contracts.monitoring import Load
from serve_app.fleet.handover import Condition
from serve_app.fleet.peers import Peer
from serve_app.fleet.reports import EngineReport
from serve_app.fleet.routing import PrefixIndex
from serve_app.fleet.scheduler_link import LinkEvents, SchedulerLink
from serve_app.fleet.streams import Stream
from serve_app.metrics import RequestMetrics, Totals

_LOAD_SECONDS = 1.0


class Home(NamedTuple):
    """What an ingress's links to its engines share."""

    ingress: str  # its replica's id
    rank: int  # among the ingresses
    totals: Totals
    banned: dict[bytes, float]  # as in its report
    event_interval: Callable[[], float]
    on_progress: Callable[[], None]
    on_change: Callable[[], None]
    on_crash: Callable[[BaseException], None]


class EngineLink:
    def __init__(self, peer: Peer, home: Home) -> None:
        """`peer` must have started."""
        self.peer, self._home = peer, home
        settings, capacity = self.report.settings, self._capacity
        self.metrics = RequestMetrics(settings.names[0], peer.id, home.totals)
        blocks = capacity.blocks + capacity.host_blocks
        self.prefixes = PrefixIndex(blocks * settings.block_size // len(capacity.groups))
        # A failed call may mean that the replica has died, which is worth learning at once.
        events = LinkEvents(self._on_progress, peer.wake.set, self._on_change, home.on_crash)
        self.scheduler = SchedulerLink(
            home.ingress, self.metrics, self.prefixes, home.event_interval, events
        )
        self.is_released = False  # It is leaving, and this ingress has told it that it may.
        self._outage: asyncio.TimerHandle | None = None  # counts down the recovery timeout
        self._overdue = False  # that timeout has passed, and it still makes no progress
        self._load = Load()

    @property
    def report(self) -> EngineReport:
        return self.peer.report

    @property
    def is_shrunk(self) -> bool:
        """Also while it grows, until it has measured its new pool."""
        return self.report.view.shrunk_to is not None or self.report.view.must_measure

    @property
    def context(self) -> int:
        return self._capacity.context

    @property
    def blocks(self) -> int:
        return self._capacity.blocks

    def has_room_for(self, stream: Stream) -> bool:
        """A shrunk engine takes a stream as far as it can, since most end before their limit."""
        if self.is_shrunk:
            return self.context > stream.length
        return self.context >= stream.submission.max_length

    @property
    def open_requests(self) -> int:
        """Those of every ingress."""
        return len(self.scheduler.ids) + self.scheduler.open_elsewhere.total()

    @property
    def condition(self) -> Condition:
        report = self.report
        if report.crash or report.view.needs_operator or self._overdue:
            return Condition.FAILED
        is_cut_off = self.peer.is_silent or self.scheduler.error
        if is_cut_off or report.view.phase not in ("serving", "swapping"):
            return Condition.REBUILDING
        if report.is_leaving:
            return Condition.LEAVING
        return Condition.SERVING if report.view.phase == "serving" else Condition.SWAPPING

    @property
    def state(self) -> str:
        if self.report.is_leaving:
            return "draining"
        if self.condition is Condition.FAILED or self.report.view.phase == "failed":
            return "failed"
        return "serving" if self._is_serving else "recovering"

    @property
    def reason(self) -> str:
        """Why it isn't serving."""
        silence = "its replica doesn't answer" if self.peer.is_silent else ""
        return self.report.crash or silence or self.report.view.reason or self.scheduler.error or ""

    def unavailable_reason(self) -> str | None:
        """Why it can't make progress now. A group swap is too short to count."""
        if self.report.crash or self.report.view.needs_operator:
            return f"The engine has stopped: {self.reason}"
        if self._overdue:
            seconds = self.report.settings.recovery_timeout
            return f"The engine did not recover within {seconds:g} s: {self.reason}"
        if self.condition is Condition.REBUILDING:
            return f"The engine is being rebuilt: {self.reason}"
        return None

    def update(self) -> None:
        """Take in the peer's latest report."""
        scheduler = None if self.is_released else self.report.view.scheduler
        self.scheduler.connect(scheduler, self.context)
        if self._is_serving or not (self._outage or self._overdue):
            self._restart_outage_clock()

    def release(self) -> None:
        self.is_released = True
        self.scheduler.connect(None)
        self._restart_outage_clock()

    async def load(self) -> Load:
        """The scheduler's own count, or its last if it is slow to answer."""
        scheduler = self.report.view.scheduler
        if scheduler is None or self.is_released:
            return Load(waiting=len(self.scheduler.ids))
        with contextlib.suppress(RayError, TimeoutError):
            self._load = await asyncio.wait_for(scheduler.load.remote(), _LOAD_SECONDS)
        return self._load

    @property
    def _capacity(self) -> Capacity:
        assert self.report.view.capacity
        return self.report.view.capacity

    @property
    def _is_serving(self) -> bool:
        is_cut_off = self.peer.is_silent or self.scheduler.error
        return self.report.view.phase == "serving" and not is_cut_off

    def _on_change(self) -> None:
        self.update()
        self._home.on_change()

    def _on_progress(self) -> None:
        if self._outage or self._overdue:
            self._restart_outage_clock()
        self._home.on_progress()

    def _restart_outage_clock(self) -> None:
        if self._outage:
            self._outage.cancel()
        self._outage, self._overdue = None, False
        if not self._is_serving and not self.is_released:
            seconds = self.report.settings.recovery_timeout
            self._outage = asyncio.get_running_loop().call_later(seconds, self._give_up_waiting)

    def _give_up_waiting(self) -> None:
        self._outage, self._overdue = None, True
        log.error(f"{self.unavailable_reason()}. It gets no requests while it keeps trying.")
        self._home.on_change()
