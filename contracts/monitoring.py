"""What the engine says about itself."""

from dataclasses import dataclass
from typing import Literal

Role = Literal[
    "ingress", "engine", "supervisor", "scheduler", "kv_manager", "worker", "standby", "encoder"
]
# A swap replaces the workers. A rebuild replaces the KV managers too, and so loads the weights.
Phase = Literal["starting", "serving", "swapping", "rebuilding", "failed"]


@dataclass(frozen=True, slots=True)
class Process:
    node_id: str
    node: str  # its address
    pid: int
    started: int  # tells it from a later process with the same pid


@dataclass(frozen=True, slots=True)
class ActorStatus:
    role: Role
    pid: int
    node: str
    rank: int | None = None
    device: str | None = None
    attention: str | None = None


@dataclass(slots=True)
class Incident:
    time: str
    cause: str
    action: str
    pause_ms: int | None  # None until the engine computes again


@dataclass(frozen=True, slots=True)
class Load:
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    steps: int = 0
    prefills: tuple[tuple[int, int], ...] = ()  # each long prompt's computed and total tokens
