"""What the replicas of an application tell each other about themselves."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from actors.supervision.incidents import MAX_INCIDENTS, timestamp
from actors.supervision.view import View
from contracts.monitoring import Incident, Role
from contracts.settings import Settings
from contracts.shard import Topology
from modeling.spec import ModelSpec


class Entry(NamedTuple):
    replica: str
    model: str | None  # None for an ingress
    incident: Incident
    lost: Role | None = None  # the replica's role, if the incident is its own loss

    @property
    def key(self) -> tuple[str, ...]:
        """Every witness of a loss has its own time for it, and they all make one entry."""
        return (self.replica,) if self.lost else (self.replica, self.incident.time)


@dataclass(frozen=True)
class History:
    """The incidents of replicas that have gone. Each replica has a copy, so none loses them."""

    entries: tuple[Entry, ...] = ()  # the latest ones, oldest first
    losses: Counter[Role] = field(default_factory=Counter)  # of all time

    def with_entries(self, *new: Entry) -> "History":
        entries, losses = {entry.key: entry for entry in self.entries}, self.losses.copy()
        for entry in new:
            if entry.lost and entry.key not in entries:
                losses[entry.lost] += 1
            entries[entry.key] = _joined(entry, entries.get(entry.key, entry))
        in_order = sorted(entries.values(), key=lambda entry: (entry.incident.time, entry.key))
        return History(tuple(in_order[-MAX_INCIDENTS:]), losses)

    def merged(self, other: "History") -> "History":
        """The same in either order, so that copies come to agree."""
        entries = self.with_entries(*other.entries).entries
        listed = Counter(entry.lost for entry in entries if entry.lost)
        return History(entries, self.losses | other.losses | listed)


def _joined(one: Entry, other: Entry) -> Entry:
    """Whoever killed a silent replica knows why. To the other witnesses it merely died."""
    entry = max(one, other, key=_completeness)
    cause = max(one.incident.cause, other.incident.cause, key=lambda cause: (len(cause), cause))
    return entry._replace(incident=replace(entry.incident, cause=cause))


def _completeness(entry: Entry) -> tuple[int, str, str]:
    """Of several accounts, that of the longest pause counts. The rest only breaks ties."""
    incident = entry.incident
    pause = -1 if incident.pause_ms is None else incident.pause_ms
    return pause, incident.time, incident.action


class AdapterEntry(NamedTuple):
    """What a name stands for. Of two entries, the greater is the later."""

    changed_at: int  # 0 for one from the settings
    name: str
    path: str  # empty once it has been unloaded
    base: str  # the name of its model
    digest: bytes = b""  # of the contents that were loaded at run time


AdapterList = dict[str, AdapterEntry]


def latest_entries(ours: AdapterList, theirs: AdapterList) -> AdapterList:
    return ours | {name: max(entry, ours.get(name, entry)) for name, entry in theirs.items()}


@dataclass(frozen=True)
class EngineReport:
    settings: Settings
    model: ModelSpec | None = None  # None until it has first served
    view: View = field(default_factory=View)
    crash: str | None = None  # the error that ended its supervision
    is_leaving: bool = False
    history: History = History()
    adapters: AdapterList = field(default_factory=dict)  # kept here to outlive the ingresses

    @property
    def has_started(self) -> bool:
        return self.model is not None

    @property
    def topology(self) -> Topology:
        return self.view.shrunk_to or self.settings.topology


@dataclass(frozen=True)
class IngressReport:
    has_started: bool = False
    is_leaving: bool = False
    released: frozenset[str] = frozenset()  # the leaving engines that it has finished with
    # The prompts that brought workers down, by their fingerprints, and until when they are refused.
    banned: dict[bytes, float] = field(default_factory=dict)
    history: History = History()
    adapters: AdapterList = field(default_factory=dict)  # the changes since start-up


@dataclass(frozen=True)
class EncoderReport:
    settings: Settings
    context: int | None = None  # None until it has loaded the model
    is_leaving: bool = False

    @property
    def has_started(self) -> bool:
        return self.context is not None

    @property
    def topology(self) -> Topology:
        return self.settings.topology


Report = EngineReport | IngressReport | EncoderReport


def ingress_loss(replica: str, last: IngressReport | None, cause: str) -> Entry | None:
    """The incident of an ingress that has gone, unless Serve stopped it or it never started."""
    if last is None or last.is_leaving or not last.has_started:
        return None
    action = "its connections ended, and the engines dropped its requests"
    incident = Incident(timestamp(), f"ingress replica {replica} {cause}", action, pause_ms=0)
    return Entry(replica, None, incident, lost="ingress")
