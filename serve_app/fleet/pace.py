"""How often a stream may send an event. Under load, one event holds several tokens.

Events that crowd an event loop hold up new requests by seconds, and Serve's proxy gives no
back-pressure.
"""

import asyncio

# Events a second, of all streams, on a host that keeps up.
THROUGH_PROXY = 1600
DIRECT = 4000  # for each ingress that listens itself
_HARMLESS_LAG_SECONDS = 0.002
_LONGEST_BRAKED_SECONDS = 0.16
_PROBE_SECONDS = 0.02
_SMOOTHING = 0.2


class Pace:
    def __init__(self, events_per_second: float = THROUGH_PROXY) -> None:
        self._events_per_second = events_per_second
        self._lag = 0.0  # how late the event loop's timers have been
        self._probing = False

    def interval(self, streams: int) -> float:
        """Seconds between one stream's events: longer with more streams, or a lagging loop."""
        if not self._probing:
            self._probing, loop = True, asyncio.get_running_loop()
            loop.call_later(_PROBE_SECONDS, self._note_lag, loop.time() + _PROBE_SECONDS)
        even = streams / self._events_per_second
        return max(even, min(even * self._lag / _HARMLESS_LAG_SECONDS, _LONGEST_BRAKED_SECONDS))

    def _note_lag(self, due: float) -> None:
        self._lag += _SMOOTHING * (asyncio.get_running_loop().time() - due - self._lag)
        self._probing = False
