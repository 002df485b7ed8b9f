"""The engine's counters as Prometheus metrics, and the `/metrics` server. No label holds an id."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.serving import listening
from orchestrator.telemetry.config import MetricsConfig
from orchestrator.telemetry.stats import Histogram, Telemetry
from orchestrator.types import Outcome, StopReason

Samples = Iterable[tuple[Sequence[str], float]]
_STAGE = ("stage", "name")


class EngineCollector(Collector):
    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry

    def collect(self) -> Iterator[Metric]:
        yield from self._run()
        yield from self._stages()
        yield from self._feedback()

    def _run(self) -> Iterator[Metric]:
        t = self._telemetry
        tallies, variant = list(t.variants.values()), ["variant"]
        planned = [([v.name], v.planned) for v in tallies]
        yield _gauge("planned", "Rollouts that the run plans.", variant, planned)
        outcomes = [([v.name, status], v.outcomes[status]) for v in tallies for status in Outcome]
        yield _gauge("finished", "Rollouts of the run that have an outcome.", [*variant, "status"], outcomes)
        reasons = [([v.name, reason], v.stop_reasons[reason]) for v in tallies for reason in StopReason]
        yield _counter(
            "stop_reasons", "Scored rollouts, by why their episode ended.", [*variant, "reason"], reasons
        )
        tokens = [([v.name, "prompt"], v.prompt_tokens) for v in tallies]
        tokens += [([v.name, "completion"], v.completion_tokens) for v in tallies]
        yield _counter("tokens", "Tokens that the policy reported.", [*variant, "kind"], tokens)
        yield _histogram(
            "reward", "Rewards of scored rollouts.", variant, [([v.name], v.rewards) for v in tallies]
        )
        sessions = [([name, "busy"], pool.open - pool.idle) for name, pool in t.pools.items()]
        sessions += [([name, "idle"], pool.idle) for name, pool in t.pools.items()]
        yield _gauge("sessions", "Open environment sessions.", ["name", "state"], sessions)
        yield _histogram("event_loop_lag_seconds", "How late timers fire.", (), [((), t.loop_lag)])

    def _stages(self) -> Iterator[Metric]:
        stages = list(self._telemetry.stages.items())
        yield _counter(
            "stage_completed", "Calls that succeeded.", _STAGE, [(key, s.completed) for key, s in stages]
        )
        yield _counter(
            "stage_errors",
            "Calls that went wrong, retried or not.",
            (*_STAGE, "kind"),
            [((*key, kind), n) for key, s in stages for kind, n in s.errors.items()],
        )
        yield _counter(
            "stage_retries",
            "Calls that were tried again.",
            (*_STAGE, "kind"),
            [((*key, kind), n) for key, s in stages for kind, n in s.retries.items()],
        )
        yield _counter(
            "stage_throttled_seconds",
            "Time during which a limit held up at least one call.",
            (*_STAGE, "limit"),
            [((*key, limit), n) for key, s in stages for limit, n in s.throttled().items()],
        )
        yield _histogram(
            "stage_duration_seconds",
            "Time from dispatch to success.",
            _STAGE,
            [(key, s.latency) for key, s in stages],
        )
        yield _gauge("stage_queued", "Calls that wait.", _STAGE, [(key, s.queued) for key, s in stages])
        yield _gauge("stage_in_flight", "Calls under way.", _STAGE, [(key, s.in_flight) for key, s in stages])
        yield _gauge(
            "stage_capacity",
            "Calls that may be under way at once.",
            _STAGE,
            [(key, s.capacity) for key, s in stages if s.capacity is not None],
        )
        yield _gauge(
            "stage_breaker_open",
            "1 while an outage pauses calls.",
            _STAGE,
            [(key, s.down) for key, s in stages],
        )

    def _feedback(self) -> Iterator[Metric]:
        sinks = [([name], backlog) for name, backlog in self._telemetry.backlogs.items()]
        yield _gauge(
            "feedback_pending", "Calls not yet delivered.", ["name"], [(k, b.pending) for k, b in sinks]
        )
        yield _gauge(
            "feedback_dead_letters", "Calls refused for good.", ["name"], [(k, b.dead) for k, b in sinks]
        )
        yield _gauge(
            "feedback_oldest_age_seconds",
            "Age of the oldest undelivered call.",
            ["name"],
            [(k, b.oldest_age) for k, b in sinks],
        )


def _gauge(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"rollout_{name}", text, labels=labels), samples)


def _counter(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"rollout_{name}", text, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for values, number in samples:
        family.add_metric([str(value) for value in values], number)
    return family


def _histogram(
    name: str, text: str, labels: Sequence[str], samples: Iterable[tuple[Sequence[str], Histogram]]
) -> Metric:
    family = HistogramMetricFamily(f"rollout_{name}", text, labels=labels)
    for values, histogram in samples:
        edges = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(edges, itertools.accumulate(histogram.counts), strict=True))
        # The client leaves out the sum and count where buckets are negative; dashboards need both.
        family.add_metric(values, buckets, None)
        named = dict(zip(labels, values, strict=True))
        family.add_sample(f"{family.name}_count", named, buckets[-1][1])
        family.add_sample(f"{family.name}_sum", named, histogram.total)
    return family


def handler(telemetry: Telemetry, run_name: str) -> Handler:
    """Answers a scrape. Whoever mounts it checks the token."""
    registry = CollectorRegistry()
    registry.register(EngineCollector(telemetry))
    ProcessCollector(registry=registry)

    async def metrics(request: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=generate_latest(registry), headers={"Content-Type": kind})

    return metrics


@contextlib.asynccontextmanager
async def serve(config: MetricsConfig, telemetry: Telemetry, run_name: str = "") -> AsyncIterator[None]:
    token = (
        telemetry.secrets.read(config.token_env, needed_by="metrics.token_env") if config.token_env else None
    )
    app = web.Application()
    app.router.add_get("/metrics", handler(telemetry, run_name))
    async with listening(app, config.host, config.port, token=token, port_setting="metrics.port") as url:
        telemetry.log.info("serving metrics", url=f"{url}/metrics")
        yield
