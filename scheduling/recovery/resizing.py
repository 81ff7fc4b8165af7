"""When an engine moves to other GPUs, goes on with fewer, or grows back. It touches no clock."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from contracts.monitoring import Phase
from contracts.settings import Settings
from contracts.shard import Topology
from scheduling.recovery.topologies import best_topology

# Ray itself moves a lost node's reservation to a spare, well within this time.
SPARE_SECONDS = 3.0
# For this long, a topology that failed to start is avoided, and a loss after growing is a relapse.
PROBATION_SECONDS = 600.0
_MOST_DOUBLINGS = 4


@dataclass(frozen=True)
class Situation:
    """GPUs are counted by node."""

    topology: Topology
    phase: Phase
    reserved: Counter[str]  # the engine's own, in use or not, on nodes that are alive
    free: Counter[str]
    has_lost_node: bool = False  # Some rank's node has gone, and Ray has found it no other.
    failing_node: str | None = None  # that of a GPU which keeps failing
    needs_operator: bool = False


class Move(NamedTuple):
    topology: Topology
    # Keeping it, nobody else can take the GPUs meanwhile, and Ray goes on seeking the lost ones.
    keeps_reservation: bool


class Resizer:
    def __init__(
        self, settings: Settings, fits: Callable[[Topology], bool], has_whole_stages: bool
    ) -> None:
        """`has_whole_stages` says whether each stage began on a single node."""
        self._settings = settings
        self._fits = fits
        self._has_whole_stages = has_whole_stages
        self._wanted: Move | None = None
        self._wanted_since = 0.0
        self._unproved: Topology | None = None  # It was moved to, and has yet to serve.
        self._avoided_until: dict[Topology, float] = {}
        self._grown_at = -math.inf
        self._relapses = 0  # in a row

    def review(self, situation: Situation, now: float) -> Move | None:
        """The move to make now, if any. Call it every moment, unless all is well."""
        is_broken = self._is_broken(situation, now)
        move = self._best_move(situation, now)
        grows = move is not None and move.topology.gpus > situation.topology.gpus
        if not (is_broken or (grows and situation.phase == "serving")):
            move = None
        if move != self._wanted:
            self._wanted, self._wanted_since = move, now
        if move is None or now - self._wanted_since < self._patience(situation, is_broken):
            return None
        self._wanted = None
        if move.topology != situation.topology:
            self._unproved = move.topology
        if grows:
            self._grown_at = now
        elif move.topology.gpus < situation.topology.gpus:
            is_relapse = now - self._grown_at < PROBATION_SECONDS
            self._relapses = self._relapses + 1 if is_relapse else 0
        return move

    def note_serving(self) -> None:
        if self._unproved:
            self._avoided_until.pop(self._unproved, None)
        self._unproved = None

    def best(self, gpus: Mapping[str, int], now: float) -> Topology | None:
        full = self._settings.topology

        def works(topology: Topology) -> bool:
            is_avoided = now < self._avoided_until.get(topology, -math.inf)
            return not is_avoided and (topology == full or self._fits(topology))

        min_gpus = self._settings.min_gpus or full.gpus
        return best_topology(full, min_gpus, gpus, works, self._has_whole_stages)

    def _is_broken(self, situation: Situation, now: float) -> bool:
        """Whether it can't serve as it is placed."""
        if situation.has_lost_node or situation.failing_node:
            return True
        has_failed = situation.phase == "failed" and not situation.needs_operator
        if has_failed and situation.topology == self._unproved:
            # Planning only estimates memory, and knows nothing of a new node's links and files.
            self._avoided_until[situation.topology] = now + PROBATION_SECONDS
            return True
        return False

    def _best_move(self, situation: Situation, now: float) -> Move | None:
        gpus = situation.reserved + situation.free
        if situation.failing_node:
            gpus -= Counter([situation.failing_node])
        topology = self.best(gpus, now)
        if topology is None:
            return None
        # Ray can't be told to leave out one GPU of a reservation.
        keeps = not situation.failing_node and topology == self.best(situation.reserved, now)
        return Move(topology, keeps)

    def _patience(self, situation: Situation, is_broken: bool) -> float:
        """Growing pauses the streams, so hardware that comes and goes must stay ever longer."""
        if is_broken:
            return SPARE_SECONDS if situation.has_lost_node else 0.0
        return self._settings.regrow_delay * 2 ** min(self._relapses, _MOST_DOUBLINGS)
