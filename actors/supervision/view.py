"""What the supervisor publishes about the engine."""

from dataclasses import dataclass, field
from typing import Any

from contracts.cache_kinds import Capacity
from contracts.hardware import Device
from contracts.monitoring import ActorStatus, Incident, Phase, Process
from contracts.shard import Shard, Topology
from contracts.steps import StepCost

# By shard and dtype, since a rebuild on other GPUs may hold the same weights in another way.
WeightChecksums = dict[tuple[Shard, str], int]


@dataclass(frozen=True)
class View:
    """The owner keeps the latest, and hands it to the next supervisor if this one is lost."""

    version: int = 0
    phase: Phase = "starting"
    reason: str = ""  # why it isn't serving
    epoch: int = 0
    capacity: Capacity | None = None
    cost: StepCost | None = None
    must_measure: bool = False  # Those two are still another topology's.
    shrunk_to: Topology | None = None  # while it has fewer GPUs than its settings ask for
    device: Device | None = None  # its largest, with which other topologies are planned
    scheduler: Any = None  # its actor handle, once it takes requests
    actors: list[ActorStatus] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)  # all that may hold memory
    needs_operator: bool = False  # it won't recover until somebody acts on `reason`
    weight_checksums: WeightChecksums = field(default_factory=dict)  # as they first loaded
    failing_gpu: tuple[str, str] | None = None  # its node's id and its label

    @property
    def is_well(self) -> bool:
        return self.phase == "serving" and not self.shrunk_to
