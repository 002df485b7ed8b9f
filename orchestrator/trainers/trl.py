"""The engine as the `rollout_func` of TRL's `GRPOTrainer`.

TRL gets one row for each prompt, in order. A rollout that cannot be a row is a masked stub whose reward is
None, which TRL leaves out of the group's mean.
"""

import asyncio
import functools
import hashlib
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from orchestrator.client import Client
from orchestrator.errors import ConfigError
from orchestrator.service.wire import PolicyServers
from orchestrator.tasks.values import shown
from orchestrator.trainers import records
from orchestrator.trainers.model_policy import ModelPolicy
from orchestrator.trainers.trl_rewards import StubMask
from orchestrator.types import Rollout, TokenRecord
from orchestrator.util.blocking import call_on

if TYPE_CHECKING:
    from orchestrator.config.job import JobConfig
    from orchestrator.engine.orchestrator import Orchestrator

__all__ = ["ModelPolicy", "RolloutFunc", "rollout_reward"]

_LEFT_OUT = {
    "failed": "failed or were cancelled. `rollout report` shows why",
    "split": "have several token records, which cannot be one row",
    "no_tokens": "have no token record",
}
_ADVICE = "Pass RolloutFunc(task_for=...), a function from a prompt to its row."
_canonical = msgspec.json.Encoder(order="sorted", enc_hook=repr).encode
_log = logging.getLogger("orchestrator.trainers")


class RolloutFunc:
    """Plays TRL's prompts on `source`, an `Orchestrator` or a `Client` that was opened with `with`.

    `task_for` gives the row or the `Task` for a prompt. By default that is its row in the trainer's data set.
    With `own_weight_sync`, the caller keeps the policy's server up to date, as TRL does only for `use_vllm`.
    A rollout with several token records stops the training, unless `leave_out_split` is set.
    """

    def __init__(
        self,
        source: "Orchestrator | Client",
        *,
        task_for: Callable[[Any], Any] | None = None,
        variant: str | None = None,
        own_weight_sync: bool = False,
        leave_out_split: bool = False,
    ) -> None:
        self._source = source
        self._task_for = task_for
        self._variant = variant
        self._own_weight_sync = own_weight_sync
        self._leave_out_split = leave_out_split
        self._stub_mask = StubMask()
        self._groups_may_be_split = False
        self._rows: dict[bool, _RowsByPrompt] = {}
        # Makes the submission keys unique. TRL assumes that every row comes from its current weights, so it
        # must never get the stored rollouts of another rank or of an earlier start.
        self._name = uuid.uuid4().hex[:12]
        self._calls = 0
        self._has_had_tokens = False
        self._warned: set[str] = set()

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> dict[str, list[Any]]:
        training = trainer.model.training
        size = trainer.num_generations if training else trainer.num_generations_eval
        if training or trainer.state.global_step:
            self._check_weights(trainer)
        if len(prompts) % size:  # alike on every rank, so that they stop together
            self._check_split_groups(len(prompts), size)
        groups = groups_in(prompts, trainer.accelerator.process_index * len(prompts), size)
        task_for = self._task_for or self._rows_of(trainer, training)
        tasks = [task_for(prompts[group[0]]) for group in groups]
        self._calls += 1

        def play() -> list[Rollout]:
            return call_on(self._source, self._play(groups, tasks, trainer.state.global_step))

        policy = self._model_policy()
        rollouts = policy._sample_during(play, trainer) if policy else play()
        columns = self._columns(rollouts, trainer.processing_class)
        stubs = [reason is not None for reason in columns["rollout_left_out"]]
        self._stub_mask.apply(getattr(trainer, "reward_funcs", []), stubs)
        return columns

    def _check_weights(self, trainer: Any) -> None:
        """A Python policy in this process can reach the trainer's model. A server has weights of its own."""
        policies = [job.policy for job in self._jobs()]
        here = policies and all(policy.type == "python" or policy.simulated for policy in policies)
        updated = getattr(trainer, "use_vllm", False) and getattr(trainer, "vllm_mode", "server") == "server"
        if not (here or updated or self._own_weight_sync):
            raise ConfigError(
                "the policy is an outside server, and TRL would never send it new weights, so every step "
                'would learn from the first ones. Set use_vllm=True and vllm_mode="server" in GRPOConfig, '
                "with the policy at that server, or use policy=ModelPolicy(). If you update the server "
                "yourself, pass RolloutFunc(..., own_weight_sync=True)."
            )
        if updated and not self._own_weight_sync:
            for name, servers in self._servers.items():
                if self._variant in (None, name):
                    _check_servers(servers, trainer.temperature)

    @functools.cached_property
    def _servers(self) -> dict[str, PolicyServers]:
        if isinstance(self._source, Client):
            return self._source.health_sync().servers
        from orchestrator.engine.orchestrator import variants_of
        from orchestrator.service.policy_servers import policy_servers

        return policy_servers(variants_of(self._source))

    def _check_split_groups(self, share: int, size: int) -> None:
        if self._groups_may_be_split:
            return
        if isinstance(self._source, Client):
            graded = any(self._variant in (None, name) for name in self._source.health_sync().group_graded)
        else:
            graded = any(grader.grades_groups for job in self._jobs() for grader in job.graders)
        if graded:
            raise ConfigError(
                f"each rank has {share} rollouts, which splits groups of {size} between ranks, so the job's "
                "group grader would see only a part of each. Make a rank's share of a generation batch a "
                "multiple of num_generations, and of an evaluation batch a multiple of num_generations_eval."
            )
        self._groups_may_be_split = True

    async def _play(self, groups: list[range], tasks: list[Any], version: int) -> list[Rollout]:
        # A submission has one group size, but a rank can hold parts of groups as well as whole ones.
        by_size: dict[int, list[int]] = defaultdict(list)
        for number, group in enumerate(groups):
            by_size[len(group)].append(number)
        keys = {size: f"trl-{self._name}-{self._calls}-{size}" for size in by_size}
        # TRL asks only once its weights are in place, so this both states the version and lifts any pause.
        await self._source.resume(version)
        for size, numbers in by_size.items():
            own = [tasks[number] for number in numbers]
            await self._source.submit(own, key=keys[size], variant=self._variant, rollouts_per_task=size)
        batches = await asyncio.gather(*map(self._source.result, keys.values()))
        if len(roles := {group.role for group in batches[0].groups}) > 1:
            raise ConfigError(
                f"TRL takes one sequence for each rollout, but the job trains {len(roles)} roles. "
                "Set train: false for all but one."
            )
        played = {
            number: group
            for numbers, batch in zip(by_size.values(), batches, strict=True)
            for number, group in zip(numbers, batch.groups, strict=True)
        }
        return [rollout for number in range(len(groups)) for rollout in played[number].rollouts]

    def _columns(self, rollouts: list[Rollout], processor: Any) -> dict[str, list[Any]]:
        reasons = [_left_out(rollout) for rollout in rollouts]
        if "split" in reasons and not self._leave_out_split:
            raise ConfigError(_several_records(rollouts[reasons.index("split")]))
        if any(not why and r.policy_version is None for r, why in zip(rollouts, reasons, strict=True)):
            raise ConfigError(
                "the policy's server may have restarted since its weights were updated, and TRL would take "
                "its rollouts for those of the current weights. Load these into it, and call `add_replica`."
            )
        self._has_had_tokens |= any(map(records.were_withheld, rollouts))
        self._report(Counter(reasons))
        end = getattr(processor, "tokenizer", processor).eos_token_id
        stub = TokenRecord(prompt_ids=[end], response_ids=[end], mask=[0], logprobs=[0.0], spans=[])
        rows = [stub if why else records.records_of(r)[0] for r, why in zip(rollouts, reasons, strict=True)]
        return {
            "prompt_ids": [row.prompt_ids for row in rows],
            "completion_ids": [row.response_ids for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "env_mask": [row.mask for row in rows],
            "rollout_id": [rollout.id for rollout in rollouts],
            "rollout_reward": [None if why else r.reward for r, why in zip(rollouts, reasons, strict=True)],
            "rollout_left_out": reasons,
        }

    def _report(self, counts: Counter[str | None]) -> None:
        self._has_had_tokens |= bool(counts[None] or counts["split"])
        if counts["no_tokens"] and not self._has_had_tokens:
            raise ConfigError(records.NO_TOKENS)
        for reason, words in _LEFT_OUT.items():
            if counts[reason] and reason not in self._warned:
                self._warned.add(reason)
                message = "%d of %d rollouts %s. They are left out, and counted as rollouts/%s from now on."
                _log.warning(message, counts[reason], counts.total(), words, reason)

    def _rows_of(self, trainer: Any, training: bool) -> "_RowsByPrompt":
        if training not in self._rows:
            found = trainer.train_dataset if training else trainer.eval_dataset
            datasets = found.values() if isinstance(found, Mapping) else [] if found is None else [found]
            self._rows[training] = _RowsByPrompt(datasets)
        return self._rows[training]

    def _jobs(self) -> list["JobConfig"]:
        """Those that may play the prompts. A `Client` knows none."""
        if isinstance(self._source, Client):
            return []
        from orchestrator.engine.orchestrator import variants_of

        variants = variants_of(self._source)
        # A name that is wrong is refused later, with the right ones.
        return [v.job for v in variants if v.name == self._variant] or [v.job for v in variants]

    def _model_policy(self) -> ModelPolicy | None:
        for job in self._jobs():
            target = getattr(job.policy, "target", None)
            if target is ModelPolicy:
                raise ConfigError("pass an instance: policy=ModelPolicy()")
            if isinstance(target, ModelPolicy):
                return target
        return None


def rollout_reward(
    *,
    rollout_reward: list[float | None] | None = None,
    rollout_left_out: Sequence[str | None] = (),
    log_metric: Callable[[str, float], None] | None = None,
    **_: Any,
) -> list[float | None]:
    """For `reward_funcs`: the reward that the engine recorded for each row, or None."""
    if rollout_reward is None:
        raise ConfigError("rollout_reward needs the trainer to have rollout_func=RolloutFunc(engine)")
    if log_metric is not None:
        for reason in _LEFT_OUT:
            log_metric(f"rollouts/{reason}", rollout_left_out.count(reason) / len(rollout_reward))
    return rollout_reward


def _check_servers(servers: PolicyServers, temperature: float) -> None:
    if servers.count > 1:
        raise ConfigError(
            f"TRL sends new weights to one server, but policy.base_url lists {servers.count}. "
            "Use one, with vLLM's --data-parallel-size."
        )
    # Left unset, it is whatever the model's generation config says.
    if (own := "not set" if servers.temperature is None else servers.temperature) != temperature:
        raise ConfigError(
            f"TRL computes its loss at the temperature {temperature:g}, but the policy's is {own}. "
            f"Set policy.sampling.temperature to {temperature:g}."
        )


def _left_out(rollout: Rollout) -> str | None:
    if rollout.reward is None:
        return "failed"
    return {0: "no_tokens", 1: None}.get(len(records.records_of(rollout)), "split")


def _several_records(rollout: Rollout) -> str:
    found = records.records_of(rollout)
    cause = (
        "a turn's prompt did not begin with the ids before it (see docs/tokens.md)"
        if any(record.split for record in found)
        else "its agent had several conversations with the model (see docs/branches.md)"
    )
    return (
        f"the rollout {rollout.id} has {len(found)} token records, because {cause}. TRL takes one sequence "
        "for each rollout, so it would miss part of what earned the reward. verl and slime train on every "
        "record. If this is rare, RolloutFunc(..., leave_out_split=True) leaves such rollouts out."
    )


def groups_in(prompts: Sequence[Any], first: int, size: int) -> list[range]:
    """TRL hands over bare prompts, already repeated. This gives the range of each group, or part of one.

    `first` is this rank's offset in the whole batch.
    """
    starts = [
        at
        for at, prompt in enumerate(prompts)
        if not at or (first + at) % size == 0 or prompt != prompts[at - 1]
    ]
    return [range(start, end) for start, end in zip(starts, [*starts[1:], len(prompts)], strict=False)]


class _RowsByPrompt:
    """Finds the row that has a prompt. It keeps only indexes, since a data set may not fit in memory."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self._places: dict[bytes, tuple[Any, int]] = {}
        for dataset in datasets:
            if not hasattr(dataset, "__len__"):
                raise ConfigError(f"the rows of a streamed data set cannot be looked up. {_ADVICE}")
            for index, row in enumerate(dataset):
                earlier, at = self._places.setdefault(_digest(row["prompt"]), (dataset, index))
                if (earlier is not dataset or at != index) and _digest(earlier[at]) != _digest(row):
                    raise ConfigError(
                        f"rows {at} and {index} of the data set differ but have the same prompt, "
                        f"{shown(row['prompt'])}, and TRL passes on only the prompt. Make the prompts "
                        "differ, or remove one of the rows."
                    )

    def __call__(self, prompt: Any) -> Mapping[str, Any]:
        if (place := self._places.get(_digest(prompt))) is None:
            raise ConfigError(f"the prompt {shown(prompt)} is not in the trainer's data set. {_ADVICE}")
        row: Mapping[str, Any] = place[0][place[1]]
        return row


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(_canonical(value), digest_size=16).digest()
