"""What the supervisor publishes about the engine."""

from dataclasses import dataclass, field
from typing import Any, Literal

from contracts.engine import Capacity
from contracts.status import ActorStatus, Incident, Process
from contracts.steps import StepCost

Phase = Literal["starting", "serving", "swapping", "rebuilding", "failed"]


@dataclass(frozen=True)
class View:
    """The ingress keeps the latest, and hands it to the next supervisor if this one is lost."""

    version: int = 0
    phase: Phase = "starting"
    reason: str = ""  # why it isn't serving
    epoch: int = 0
    capacity: Capacity | None = None
    cost: StepCost | None = None
    scheduler: Any = None  # its actor handle, once it takes requests
    actors: list[ActorStatus] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)  # all that may hold memory
    failing_gpu: tuple[str, str] | None = None  # its node's id and its label
