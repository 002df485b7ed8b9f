"""Runs in TRL's venv: trains with the example's quiz, and writes what the real trainer saw to seen.json."""

import json
import runpy
import sys
from pathlib import Path

import torch
from trl import GRPOConfig, GRPOTrainer

from orchestrator import Orchestrator, Refused
from orchestrator.trainers.trl import ModelPolicy, RolloutFunc, rollout_reward

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/trl_grpo.py"))
seen = {"calls": [], "losses": [], "batches": []}


class Unreliable(EXAMPLE["Quiz"]):
    """The first episode of the second step fails, and every one of the third."""

    failures = 0

    def reset(self, task):
        if Unreliable.failures:
            Unreliable.failures -= 1
            raise Refused("the quiz is closed")
        return super().reset(task)


class Watched(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        Unreliable.failures = {1: 1, 2: len(inputs)}.get(self.state.global_step, 0)
        output = super()._generate_and_score_completions(inputs)
        seen["calls"][-1]["advantages"] = output["advantages"].tolist()
        return output

    def _get_per_token_logps_and_entropies(self, model, input_ids, *args, **kwargs):
        output = super()._get_per_token_logps_and_entropies(model, input_ids, *args, **kwargs)
        if (logprobs := output[0]).requires_grad:
            loss = {"ids": input_ids[:, -logprobs.shape[1] :].tolist(), "logprobs": logprobs.tolist()}
            logprobs.register_hook(lambda gradient: loss.update(gradient=gradient.tolist()))
            seen["losses"].append(loss)
        return output


with Orchestrator(policy=ModelPolicy(), environment=Unreliable, out="run") as engine:
    function = RolloutFunc(engine)

    def recorded(prompts, trainer):
        columns = function(prompts, trainer)
        tokenizer = trainer.processing_class
        rows = zip(columns["completion_ids"], columns["env_mask"], strict=True)
        masked = [tokenizer.decode([i for i, bit in zip(*row, strict=True) if not bit]) for row in rows]
        seen["calls"].append({**columns, "masked": masked, "training": trainer.model.training})
        return columns

    quizzes = EXAMPLE["quizzes"]()
    settings = EXAMPLE["settings"](3) | {"per_device_eval_batch_size": 2, "num_generations_eval": 1}
    trainer = Watched(
        model=sys.argv[1],
        args=GRPOConfig(**settings),
        train_dataset=quizzes,
        eval_dataset=quizzes.select([0, 1]),
        rollout_func=recorded,
        reward_funcs=rollout_reward,
    )
    generate = trainer.model.generate

    def counted(**keywords):
        seen["batches"].append(len(keywords["input_ids"]))
        return generate(**keywords)

    trainer.model.generate = counted
    weights = trainer.model.model.norm.weight
    before = weights.detach().clone()
    trainer.train()
    trainer.evaluate()

seen |= {"log": trainer.state.log_history, "moved": torch.dist(before, weights).item()}
Path("seen.json").write_text(json.dumps(seen))
