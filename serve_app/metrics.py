"""Prometheus metrics under vLLM's names.

Each ingress counts the requests that it sends to an engine. The engine's replica adds up those
counts for a scrape, so no fault resets a counter but the loss of that replica.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from actors.supervision.view import View
from contracts.monitoring import Incident, Load, Role
from contracts.requests import PromptReport
from contracts.settings import Settings
from contracts.speculation import DraftCounts

_LABELS = ("model_name", "engine")
_FINISHES = ("stop", "length", "abort", "error")
_SECONDS = [round(step * 10**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_STEP_TOKENS = [1, *(2**power for power in range(3, 15))]
_CHOICES = [1, 2, 5, 10, 20]


class ChoiceSeconds(NamedTuple):
    total: float
    queued: float
    decoding: float


class HttpOutcome(NamedTuple):
    route: str
    method: str
    status: int
    tenant: str


@dataclass(slots=True)
class Totals:
    """One ingress's, over all engines."""

    prompt: int = 0
    generated: int = 0
    preemptions: int = 0
    responses: defaultdict[HttpOutcome, int] = field(default_factory=partial(defaultdict, int))
    draft_rounds: int = 0
    drafted: int = 0
    accepted: int = 0


class _Labelled:
    """Metrics of one engine, whose label `engine` tells them from those of the others."""

    def __init__(self, model: str, replica: str) -> None:
        self._registry, self._labels = CollectorRegistry(), (model, replica)

    def collect(self) -> list[Metric]:
        return _added([self._registry.collect()])

    def _family(self, kind: type, name: str, text: str, *labels: str, **options: Any) -> Any:
        return kind(name, text, (*_LABELS, *labels), registry=self._registry, **options)

    def _gauge(self, name: str, text: str) -> Gauge:
        return self._family(Gauge, name, text).labels(*self._labels)

    def _counter(self, name: str, text: str) -> Counter:
        return self._family(Counter, name, text).labels(*self._labels)

    def _histogram(self, name: str, text: str, buckets: list[Any]) -> Histogram:
        return self._family(Histogram, name, text, buckets=buckets).labels(*self._labels)

    def _seconds(self, name: str, text: str) -> Histogram:
        return self._histogram(f"{name}_seconds", text, _SECONDS)


class RequestMetrics(_Labelled):
    """What one ingress counts of its requests on one engine."""

    def __init__(self, model: str, replica: str, totals: Totals) -> None:
        super().__init__(model, replica)
        self.replica, self._totals = replica, totals
        self._prompt = self._counter("vllm:prompt_tokens", "Prompt tokens, cached ones too.")
        self._generated = self._counter("vllm:generation_tokens", "Tokens generated.")
        self._queries = self._counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self._hits = self._counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache.")
        self._preemptions = self._counter("vllm:num_preemptions", "Requests that gave up their KV.")
        finishes = self._family(Counter, "vllm:request_success", "Ended.", "finished_reason")
        self._finishes = {reason: finishes.labels(*self._labels, reason) for reason in _FINISHES}
        self._first = self._seconds("vllm:time_to_first_token", "Until the first token.")
        self.token_gap = self._seconds("vllm:inter_token_latency", "Between two tokens.")
        self._latency = self._seconds("vllm:e2e_request_latency", "Until the last token.")
        self._queued = self._seconds("vllm:request_queue_time", "In the queue.")
        self._prefill = self._seconds("vllm:request_prefill_time", "Computing the prompt.")
        self._decode = self._seconds("vllm:request_decode_time", "From first to last token.")
        self._prompts = self._histogram("vllm:request_prompt_tokens", "Prompt lengths.", _TOKENS)
        self._answers = self._histogram(
            "vllm:request_generation_tokens", "Answer lengths.", _TOKENS
        )
        self._cached = self._counter("vllm:prompt_tokens_cached", "Prompt tokens not computed.")
        self._inference = self._seconds("vllm:request_inference_time", "Prefill and decode.")
        self._per_token = self._seconds(
            "vllm:request_time_per_output_token", "A request's mean time between tokens."
        )
        self._computed = self._histogram(
            "vllm:request_prefill_kv_computed_tokens", "Prompt lengths, less cached.", _TOKENS
        )
        self._longest = self._histogram(
            "vllm:request_max_num_generation_tokens", "Each request's longest choice.", _TOKENS
        )
        self._choices = self._histogram("vllm:request_params_n", "Each request's n.", _CHOICES)
        self._max_tokens = self._histogram(
            "vllm:request_params_max_tokens", "The most tokens that answers might have.", _TOKENS
        )
        self._step_tokens = self._histogram(
            "vllm:iteration_tokens_total", "Tokens computed in each step.", _STEP_TOKENS
        )
        self._by_tenant = [
            self._family(Counter, f"stillup:tenant_{name}", text, "tenant")
            for name, text in (
                ("requests", "A tenant's requests that have ended, in any way."),
                ("prompt_tokens", "Their prompt tokens, cached ones too."),
                ("prompt_tokens_cached", "Their prompt tokens that were not computed."),
                ("generation_tokens", "The tokens of their answers."),
            )
        ]
        spec = "vllm:spec_decode_num"
        self._rounds = self._counter(f"{spec}_drafts", "Steps in which a request had drafts.")
        self._drafted = self._counter(f"{spec}_draft_tokens", "Drafts that were verified.")
        self._accepted = self._counter(f"{spec}_accepted_tokens", "Drafts that were kept.")
        self._accepted_by_position = self._family(
            Counter, f"{spec}_accepted_tokens_per_pos", "By their place in the step.", "position"
        )

    def opened(self, prompt_tokens: int, prompt_report: PromptReport, seconds: float) -> None:
        self._totals.prompt += prompt_tokens
        self._prompt.inc(prompt_tokens)
        self._queries.inc(prompt_tokens)
        self._hits.inc(prompt_report.cached_tokens)
        self._cached.inc(prompt_report.cached_tokens)
        self._prompts.observe(prompt_tokens)
        self._computed.observe(prompt_tokens - prompt_report.cached_tokens)
        self._first.observe(seconds)
        self._queued.observe(prompt_report.queued_seconds)
        self._prefill.observe(max(0.0, seconds - prompt_report.queued_seconds))

    def generated(self, tokens: int) -> None:
        self._totals.generated += tokens
        self._generated.inc(tokens)

    def stepped(self, sizes: list[int], preemptions: int) -> None:
        self._totals.preemptions += preemptions
        self._preemptions.inc(preemptions)
        for tokens in sizes:
            self._step_tokens.observe(tokens)

    def drafted(self, counts: DraftCounts) -> None:
        accepted = sum(counts.accepted_by_position)
        self._totals.draft_rounds += counts.rounds
        self._totals.drafted += counts.drafted
        self._totals.accepted += accepted
        self._rounds.inc(counts.rounds)
        self._drafted.inc(counts.drafted)
        self._accepted.inc(accepted)
        for position, count in enumerate(counts.accepted_by_position):
            self._accepted_by_position.labels(*self._labels, position).inc(count)

    def choice_ended(
        self, reason: str, tokens: int, max_tokens: int, seconds: ChoiceSeconds
    ) -> None:
        self._finishes[reason].inc()
        if reason not in ("stop", "length"):
            return
        self._answers.observe(tokens)
        self._max_tokens.observe(max_tokens)
        self._latency.observe(seconds.total)
        self._inference.observe(max(0.0, seconds.total - seconds.queued))
        self._decode.observe(seconds.decoding)
        if tokens > 1:
            self._per_token.observe(seconds.decoding / (tokens - 1))

    def tenant_used(self, tenant: str, prompt: int, cached: int, generated: int) -> None:
        for counter, amount in zip(self._by_tenant, (1, prompt, cached, generated), strict=True):
            counter.labels(*self._labels, tenant).inc(amount)

    def request_finished(self, n: int, longest_answer: int) -> None:
        self._choices.observe(n)
        self._longest.observe(longest_answer)


class EngineMetrics(_Labelled):
    """What an engine's replica keeps: its incidents, and the last counts of every ingress."""

    def __init__(self, model: str, replica: str) -> None:
        super().__init__(model, replica)
        self._faults = self._counter("stillup:faults", "Incidents within the engine.")
        self._pauses = self._seconds("stillup:pause", "How long an incident held up the streams.")
        self._counted: dict[tuple[str, str], bool] = {}  # incidents, and whether their pause is
        self._lock = threading.Lock()
        self._by_ingress: dict[str, list[Metric]] = {}
        self._retired: set[str] = set()
        self._of_retired: list[Metric] = []

    def with_counts_of(self, by_ingress: Mapping[str, list[Metric]]) -> list[Metric]:
        """All its counters. An ingress that is missing counts as it did in the last scrape."""
        with self._lock:
            for ingress in by_ingress.keys() - self._retired:
                self._by_ingress[ingress] = by_ingress[ingress]
            return _added([self._of_retired, *self._by_ingress.values(), self.collect()])

    def retire(self, ingress: str) -> None:
        with self._lock:
            self._retired.add(ingress)
            self._of_retired = _added([self._of_retired, self._by_ingress.pop(ingress, [])])

    def note_incidents(self, incidents: list[Incident]) -> None:
        """Count what is new among the recent ones."""
        before, self._counted = self._counted, {}
        for incident in incidents:
            key = incident.time, incident.cause
            self._faults.inc(key not in before)
            if incident.pause_ms and not before.get(key):
                self._pauses.observe(incident.pause_ms / 1000)
            self._counted[key] = incident.pause_ms is not None


class _EngineGauges(_Labelled):
    def show(self, settings: Settings, view: View, load: Load, is_healthy: bool) -> None:
        assert view.capacity
        blocks = view.capacity.blocks
        usage = load.used_blocks / blocks
        gpus = (view.shrunk_to or settings.topology).gpus
        has_standby = any(actor.role == "standby" for actor in view.actors)
        for name, text, value in (
            ("vllm:num_requests_running", "Requests being computed.", load.running),
            ("vllm:num_requests_waiting", "Requests in the queue.", load.waiting),
            ("vllm:kv_cache_usage_perc", "The share of KV held, 0 to 1.", usage),
            ("stillup:healthy", "1 while the engine can make progress.", is_healthy),
            ("stillup:standby_ready", "1 while a standby group is warm.", has_standby),
            ("stillup:gpus_used", "The GPUs that the engine runs on.", gpus),
            ("stillup:gpus_wanted", "The GPUs that its settings ask for.", settings.ranks),
        ):
            self._gauge(name, text).set(value)
        names = ("block_size", "num_gpu_blocks", "cache_dtype", "enable_prefix_caching")
        pool = settings.block_size, blocks, settings.kv_cache_dtype, settings.enable_prefix_caching
        config = self._family(Gauge, "vllm:cache_config_info", "The KV pool.", *names)
        config.labels(*self._labels, *pool).set(1)


def engine_gauges(
    replica: str, settings: Settings, view: View, load: Load, is_healthy: bool
) -> list[Metric]:
    gauges = _EngineGauges(settings.names[0], replica)
    gauges.show(settings, view, load, is_healthy)
    return gauges.collect()


def fleet_metrics(
    engines: Mapping[str, int], unavailable: Collection[str], losses: Mapping[Role, int]
) -> list[Metric]:
    """`engines` has the number of healthy ones for each model."""
    by_model = ["model_name"]
    healthy = GaugeMetricFamily("stillup:engines", "Engines that are healthy.", labels=by_model)
    available = GaugeMetricFamily(
        "stillup:model_available", "1 with a healthy engine, or scaled to zero.", labels=by_model
    )
    for model, count in engines.items():
        healthy.add_metric([model], count)
        available.add_metric([model], model not in unavailable)
    lost = CounterMetricFamily("stillup:replicas_lost", "Dead or frozen ones.", labels=["role"])
    roles: tuple[Role, ...] = "engine", "ingress"
    for role in roles:
        lost.add_metric([role], losses.get(role, 0))
    return [healthy, available, lost]


def http_metrics(by_ingress: Mapping[str, Totals]) -> list[Metric]:
    """As in vLLM, `status` is a class such as 4xx. A dead ingress's series simply end."""
    labels = ["ingress", "handler", "method", "status", "code", "tenant"]
    family = CounterMetricFamily("http_requests", "HTTP responses.", labels=labels)
    for ingress, totals in by_ingress.items():
        for (route, method, code, tenant), count in totals.responses.items():
            family.add_metric(
                [ingress, route, method, f"{code // 100}xx", str(code), tenant], count
            )
    return [family]


def _added(collections: Iterable[Iterable[Metric]]) -> list[Metric]:
    """One family of each name, in which samples with the same name and labels are summed."""
    families: dict[str, Metric] = {}
    places: dict[tuple[Any, ...], int] = {}
    for collection in collections:
        for family in collection:
            empty = Metric(family.name, family.documentation, family.type)
            samples = families.setdefault(family.name, empty).samples
            for sample in family.samples:
                if sample.name.endswith("_created"):
                    continue
                place = places.setdefault((sample.name, *sample.labels.values()), len(samples))
                if place == len(samples):
                    samples.append(sample)
                else:
                    samples[place] = sample._replace(value=samples[place].value + sample.value)
    return list(families.values())


class Scrape(Collector):
    """Several engines' metrics as one page."""

    def __init__(self, collections: Iterable[list[Metric]]) -> None:
        self._families = _added(collections)

    def collect(self) -> Iterable[Metric]:
        return self._families

    def text(self) -> bytes:
        return generate_latest(self)
