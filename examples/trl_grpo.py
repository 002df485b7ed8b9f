"""GRPO on a CPU: a small model learns to keep its answers short over a quiz of two questions.

pip install ".[trl]"
python examples/trl_grpo.py [MODEL [STEPS]]
"""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from orchestrator import Orchestrator, Step
from orchestrator.trainers.trl import ModelPolicy, RolloutFunc, rollout_reward

SHOTS = [
    {"role": "system", "content": "Answer in one word."},
    {"role": "user", "content": "Capital of Japan?"},
    {"role": "assistant", "content": "Tokyo"},
    {"role": "user", "content": "Capital of Egypt?"},
    {"role": "assistant", "content": "Cairo"},
]
CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin"}


class Quiz:
    """Asks about the task's second country after its first. A right answer earns more the shorter it is."""

    def reset(self, task):
        self.countries = list(task.row["countries"])
        return Step()

    def step(self, reply):
        capital = CAPITALS[self.countries.pop(0)]
        reward = len(capital) / len(reply.text) if capital in reply.text else 0.0
        if not self.countries:
            return Step(reward=reward, done=True)
        return Step(f"Capital of {self.countries[0]}?", reward)


def quizzes():
    names = list(CAPITALS)
    return Dataset.from_list(
        [
            {"prompt": [*SHOTS, {"role": "user", "content": f"Capital of {a}?"}], "countries": [a, b]}
            for a, b in zip(names, [*names[1:], names[0]], strict=True)
        ]
    )


def settings(steps):
    return {
        "output_dir": "runs/quiz-model",
        "max_steps": steps,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "max_completion_length": 12,
        "learning_rate": 1e-5,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": "float32"},
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=10):
    with Orchestrator(policy=ModelPolicy(), environment=Quiz, out="runs/quiz") as engine:
        trainer = GRPOTrainer(
            model=model,
            args=GRPOConfig(**settings(int(steps))),
            train_dataset=quizzes(),
            rollout_func=RolloutFunc(engine),
            reward_funcs=rollout_reward,
        )
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
