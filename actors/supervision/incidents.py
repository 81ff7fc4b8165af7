"""The record of incidents: one log entry and one `/status` entry each."""

import textwrap
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from actors.base import log
from contracts.faults import Fault
from contracts.monitoring import Incident

MAX_INCIDENTS = 200


def timestamp(seconds_ago: float = 0.0) -> str:
    when = datetime.fromtimestamp(time.time() - seconds_ago, UTC)
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def age(incident: Incident) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(incident.time)).total_seconds()


class IncidentLog:
    def __init__(self, earlier: Iterable[Incident] = ()) -> None:
        self.incidents = list(earlier)
        # When each incident that still pauses the streams began, by its id, on the monotonic clock.
        self._paused_since: dict[int, float] = {}
        for incident in self.incidents:
            if incident.pause_ms is None:
                self._paused_since[id(incident)] = time.monotonic() - age(incident)

    def record(self, fault: Fault, action: str, pauses: bool = True) -> Incident:
        stamp = timestamp(fault.unnoticed)
        incident = Incident(stamp, fault.cause, action, pause_ms=None if pauses else 0)
        if pauses:
            self._paused_since[id(incident)] = time.monotonic() - fault.unnoticed
        for forgotten in self.incidents[: 1 - MAX_INCIDENTS]:
            self._paused_since.pop(id(forgotten), None)
        # This makes a new list, since views that have been published hold the old one.
        self.incidents = [*self.incidents, incident][-MAX_INCIDENTS:]
        detail = textwrap.indent(fault.detail.strip(), "    ")
        log.error(f"Incident: {fault.cause}; {action}.\n{detail}".rstrip())
        return incident

    def end_pauses(self, seconds_ago: float) -> None:
        """The engine has been computing again since `seconds_ago`."""
        resumed_at = time.monotonic() - seconds_ago
        for incident in self.incidents:
            if id(incident) in self._paused_since:
                incident.pause_ms = round(1000 * (resumed_at - self._paused_since[id(incident)]))
        self._paused_since.clear()
