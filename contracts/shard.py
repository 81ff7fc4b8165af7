"""The shape of a group of ranks, and one rank's place in it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Topology:
    tp_size: int
    stages: int = 1

    @property
    def gpus(self) -> int:
        return self.tp_size * self.stages

    def __str__(self) -> str:
        return f"TP {self.tp_size}" + (f" x PP {self.stages}" if self.stages > 1 else "")


@dataclass(frozen=True, slots=True)
class Shard:
    """Ranks count through one pipeline stage's tensor-parallel ranks, then the next stage's."""

    stage: int
    stages: int
    tp_rank: int
    tp_size: int
    layers: range
    expert_parallel: bool = False  # The stage's ranks take whole experts, not columns of each.

    @property
    def rank(self) -> int:
        return self.stage * self.tp_size + self.tp_rank

    @property
    def first_stage(self) -> bool:
        return self.stage == 0

    @property
    def last_stage(self) -> bool:
        return self.stage == self.stages - 1
