"""Requests that name a policy version: `evaluate`, and `collect` with tasks of the caller's own."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from orchestrator.calls.replica_table import ReplicaTable
from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.errors import ConfigError
from orchestrator.ledger import on_demand
from orchestrator.training.requests.runner import RequestRunner
from orchestrator.training.results.batches import has_unknown_weights
from orchestrator.training_types import Batch


async def play_at_version(
    runner: RequestRunner,
    key: str,
    runtime: VariantRuntime,
    rows: Sequence[Any] | None,
    version: int,
    size: int | None,
    sampling: dict[str, Any],
    *,
    evaluation: bool,
) -> Batch:
    """Submit and wait. What was interrupted is taken up again, unless other weights had a part in it.

    An evaluation is the result of one version, so one that an update overtakes is refused and forgotten.
    """
    began, ledger, gate = time.monotonic(), runner.ledger, runner.version_gate
    submit = functools.partial(
        runner.submit,
        key,
        runtime,
        rows,
        size=size,
        version=version,
        no_feedback=evaluation,
        sampling=sampling,
    )
    sure = _doubts(gate.table)
    new = await submit()
    while True:
        batch = await runner.result(key, began, hand_out=False)
        # A call that was paused at its server went on with the new weights, whether or not it says so.
        unreported = gate.version if gate.table.server else None
        others = _versions_in(batch, unreported) - {version}
        # Calls that bypass the policy never have a version, so a doubt that was settled must not count.
        undoubted = new and sure is not None and sure == _doubts(gate.table)
        unknown = evaluation and not undoubted and has_unknown_weights(batch, gate.table)
        if batch.repeated or not (others or unknown) or (new and not evaluation):
            await runner.hand_out(key)
            return batch
        await ledger.call(on_demand.free_key, ledger.db, key)
        if unknown and (new or gate.version != version):
            raise ConfigError(
                "a replica that may have restarted answered during the evaluation of policy_version "
                f"{version}, so the result may be that of other weights. Load that version into it, call "
                "`add_replica`, and evaluate again."
            )
        if evaluation and (new or gate.version != version):
            raise ConfigError(
                f"the weights changed to version {max(others)} during the evaluation of policy_version "
                f"{version}, so its result would mix the two. Wait for an evaluation before you update the "
                "weights. If you evaluate again, give the version that the server has now."
            )
        sure = _doubts(gate.table)
        new = await submit()


def _doubts(table: ReplicaTable) -> int | None:
    """How often replicas have been doubted so far. None while one is stale."""
    states = table.replicas.values()
    return None if any(own.status == "stale" for own in states) else sum(own.doubts for own in states)


def _versions_in(batch: Batch, unreported: int | None) -> set[int]:
    found: set[int | None] = set()
    for turn in (turn for r in batch.rollouts if r.trajectory for turn in r.trajectory.policy_turns):
        found.add(turn.policy_version)
        found.update([version for version, _, _ in turn.version_spans or ()] or [unreported])
    return {version for version in found if version is not None}
