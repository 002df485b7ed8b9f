"""The engine's counters as Prometheus metrics. No label holds the id of a task or a rollout.

A rate misses whatever a series counted before its first scrape, so every counter whose labels can be known
starts at 0. A figure that is not known, such as a mean of nothing, has no series.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client.core import Metric

from orchestrator.telemetry.bottleneck import bottleneck
from orchestrator.telemetry.stats import MAX_KINDS, Histogram, Telemetry
from orchestrator.types import Outcome, StopReason

Samples = Iterable[tuple[Sequence[str], float | None]]

_STAGE = ("stage", "name")
_VARIANT = ("variant",)
_ENDPOINT_LIMITS = ("max_concurrency", "requests_per_minute", "retry_after", "outage")
_LIMITS = {
    "policy": (*_ENDPOINT_LIMITS, "tokens_per_minute", "paused"),
    "judge": (*_ENDPOINT_LIMITS, "tokens_per_minute"),
    "http_grader": _ENDPOINT_LIMITS,
    "sessions": ("sessions", "workers"),
    "grading": ("graders", "workers"),
    "sandbox": ("cores",),
    "ledger": ("disk",),
    "feedback": ("rate_limit", "retry_after", "outage"),
}
_DROP_REASONS = ("failed", "stale", "surplus", "uniform")
_TOKEN_EVENTS = ("split", "branch", "left_out", "refused", "no_logprobs", "withheld")


def families(t: Telemetry) -> Iterator[Metric]:
    for name in ("scheduler", "grading", "ledger"):  # every job has them, but only once work starts
        t.stage(name)
    for part in (_run, _variants, _stages, _feedback, _training):
        yield from part(t)


def _run(t: Telemetry) -> Iterator[Metric]:
    yield _counter("outcomes", "Outcomes that this process has committed.", (), [((), t.finished_here)])
    yield _gauge("failures", "Failed rollouts of the whole run.", ("stage", "kind"), _few_kinds(t.failures))
    stage, limit = bottleneck(t)
    held = [((stage.stage, stage.name, limit), 1)]
    yield _gauge("limited_by", "1 for the limit that holds the run back.", (*_STAGE, "limit"), held)
    yield _gauge("oldest_age_seconds", "Age of the oldest rollout in flight.", (), [((), t.oldest_age())])
    sessions = [((name, "busy"), pool.open - pool.idle) for name, pool in t.pools.items()]
    sessions += [((name, "idle"), pool.idle) for name, pool in t.pools.items()]
    yield _gauge("sessions", "Open environment sessions.", ("name", "state"), sessions)
    yield _gauge("workers_wanted", "Workers that the executor should have.", (), [((), t.workers.wanted)])
    yield _gauge("workers_alive", "Workers that the executor has.", (), [((), t.workers.alive)])
    yield _counter("workers_lost", "Workers that died or stopped answering.", (), [((), t.workers.lost)])
    events = _from_zero(t.token_records, _TOKEN_EVENTS)
    yield _counter("token_record_events", "Turns that did not extend a token record.", ("event",), events)
    yield _histogram("event_loop_lag_seconds", "How late timers fire.", (), [((), t.loop_lag)])


def _variants(t: Telemetry) -> Iterator[Metric]:
    tallies = [((tally.name,), tally) for tally in t.variants.values()]
    yield _gauge("planned", "Rollouts that the run plans.", _VARIANT, [(k, v.planned) for k, v in tallies])
    finished = [((*k, status), v.outcomes[status]) for k, v in tallies for status in Outcome]
    yield _gauge("finished", "Rollouts of the whole run with an outcome.", (*_VARIANT, "status"), finished)
    stopped = [(k, v.stopped is not None) for k, v in tallies]
    yield _gauge("variant_stopped", "1 once a fault has stopped the variant.", _VARIANT, stopped)
    means = [(k, v.mean_reward) for k, v in tallies]
    yield _gauge("mean_reward", "Mean over the whole run, evaluations apart.", _VARIANT, means)
    yield _histogram("reward", "Rewards of scored rollouts.", _VARIANT, [(k, v.rewards) for k, v in tallies])
    reasons = [((*k, reason), v.stop_reasons[reason]) for k, v in tallies for reason in StopReason]
    yield _counter("stop_reasons", "Scored rollouts, by why they ended.", (*_VARIANT, "reason"), reasons)
    unanswered = [(k, v.unanswered) for k, v in tallies]
    yield _counter("unanswered", "Scored rollouts in which a grader found no answer.", _VARIANT, unanswered)
    spending = [(k, v.spending) for k, v in tallies if v.spending]
    tokens = [((*k, "prompt"), v.usage.policy.prompt_tokens) for k, v in spending]
    tokens += [((*k, "completion"), v.usage.policy.completion_tokens) for k, v in spending]
    yield _counter("tokens", "Tokens that the policy reported.", (*_VARIANT, "kind"), tokens)
    costs = [(k, v.cost) for k, v in spending if v.cost is not None]
    yield _counter("cost", "Cost of policy and judges, in the currency of the prices.", _VARIANT, costs)


def _stages(t: Telemetry) -> Iterator[Metric]:
    stages = list(t.stages.items())
    calls = [((*k, "ok"), s.completed) for k, s in stages]
    calls += [((*k, "error"), s.errors.total()) for k, s in stages]
    yield _counter("stage_calls", "Calls that ended; each try is one.", (*_STAGE, "result"), calls)
    errors = [((*k, *kind), n) for k, s in stages for kind, n in _from_zero(s.errors, ["other"])]
    yield _counter("stage_errors", "Calls that went wrong, retried or not.", (*_STAGE, "kind"), errors)
    retries = [(k, s.retries.total()) for k, s in stages]
    yield _counter("stage_retries", "Calls that were tried again.", _STAGE, retries)
    held = [
        ((*k, *limit), seconds)
        for k, s in stages
        for limit, seconds in _from_zero(s.throttled(), _LIMITS.get(s.stage, ()))
    ]
    yield _counter(
        "stage_throttled_seconds", "Time in which a limit held up some call.", (*_STAGE, "limit"), held
    )
    latencies = [(k, s.latency) for k, s in stages]
    yield _histogram("stage_duration_seconds", "Time from dispatch to success.", _STAGE, latencies)
    yield _gauge("stage_queued", "Calls that wait.", _STAGE, [(k, s.queued) for k, s in stages])
    yield _gauge("stage_in_flight", "Calls under way.", _STAGE, [(k, s.in_flight) for k, s in stages])
    capacities = [(k, s.capacity) for k, s in stages]
    yield _gauge("stage_capacity", "Calls that may be under way at once.", _STAGE, capacities)
    down = [(k, s.down) for k, s in stages]
    yield _gauge("stage_breaker_open", "1 while an outage pauses calls.", _STAGE, down)


def _feedback(t: Telemetry) -> Iterator[Metric]:
    sinks, name = [((label,), backlog) for label, backlog in t.backlogs.items()], ("name",)
    yield _gauge("feedback_pending", "Calls not yet delivered.", name, [(k, b.pending) for k, b in sinks])
    yield _gauge("feedback_dead_letters", "Calls refused for good.", name, [(k, b.dead) for k, b in sinks])
    ages = [(k, b.oldest_age) for k, b in sinks]
    yield _gauge("feedback_oldest_age_seconds", "Age of the oldest undelivered call.", name, ages)


def _training(t: Telemetry) -> Iterator[Metric]:
    c = t.training
    yield _gauge("training_policy_version", "The version that the trainer last gave.", (), [((), c.version)])
    yield _gauge("training_paused", "1 while the trainer has paused the policy.", (), [((), c.paused)])
    yield _counter("training_paused_seconds", "Time for which the policy was paused.", (), [((), c.paused_s)])
    serving = [((r.url,), r.status == "serving") for r in c.replicas]
    yield _gauge("replica_serving", "0 while a replica is drained or stale.", ("name",), serving)
    versions = [((r.url,), r.policy_version) for r in c.replicas]
    yield _gauge(
        "replica_policy_version", "The version that a replica is known to have.", ("name",), versions
    )
    yield _gauge("training_batch_mean_reward", "Mean reward of the latest batch.", (), [((), c.mean_reward)])
    yield _histogram("training_batch_wait_seconds", "The trainer's wait for a batch.", (), [((), c.wait)])
    lags = [((), c.staleness)]
    yield _histogram("training_staleness_versions", "How far a batch's rollouts lag behind it.", (), lags)
    held = [(("open",), c.groups_open), (("ready",), c.groups_ready)]
    yield _gauge("training_pending_groups", "Groups drawn for coming batches.", ("state",), held)
    given = [(("uniform",), c.uniform_groups), (("other",), c.groups - c.uniform_groups)]
    yield _counter("training_batch_groups", "Groups handed to the trainer.", ("rewards",), given)
    dropped = _from_zero(c.dropped, _DROP_REASONS)
    yield _counter("training_dropped_groups", "Groups left out of batches.", ("reason",), dropped)


def _from_zero(counts: Mapping[str, float], known: Iterable[str]) -> Samples:
    return [((key,), number) for key, number in {**dict.fromkeys(known, 0), **counts}.items()]


def _few_kinds(failures: Counter[tuple[str, str]]) -> Samples:
    """Plug-ins choose kinds, and each one is a time series."""
    kept: Counter[tuple[str, str]] = Counter()
    for n, ((stage, kind), count) in enumerate(failures.items()):
        kept[stage, kind if n < MAX_KINDS else "other"] += count
    return kept.items()


def _gauge(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    return _filled(Metric(f"rollout_{name}", text, "gauge"), "", labels, samples)


def _counter(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    return _filled(Metric(f"rollout_{name}", text, "counter"), "_total", labels, samples)


def _histogram(
    name: str, text: str, labels: Sequence[str], samples: Iterable[tuple[Sequence[str], Histogram]]
) -> Metric:
    # The client's own class leaves out the sum and count where buckets are negative; means need both.
    family = Metric(f"rollout_{name}", text, "histogram")
    for values, histogram in samples:
        edges = [(*values, str(bound)) for bound in histogram.bounds] + [(*values, "+Inf")]
        buckets = zip(edges, itertools.accumulate(histogram.counts), strict=True)
        _filled(family, "_bucket", (*labels, "le"), buckets)
        _filled(family, "_count", labels, [(values, sum(histogram.counts))])
        _filled(family, "_sum", labels, [(values, histogram.total)])
    return family


def _filled(family: Metric, suffix: str, labels: Sequence[str], samples: Samples) -> Metric:
    for values, number in samples:
        if number is not None:
            family.add_sample(family.name + suffix, dict(zip(labels, map(str, values), strict=True)), number)
    return family
