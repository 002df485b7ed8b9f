"""Runs in TRL's venv, once for each rank: two steps of a tiny random model, with one group over two ranks."""

import json
import os
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

from orchestrator import Orchestrator
from orchestrator.trainers.trl import ModelPolicy, RolloutFunc, rollout_reward


def length(trajectory):
    return len(trajectory.completion)


rank = os.environ["RANK"]
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
settings = GRPOConfig(
    max_steps=2,
    num_generations=4,
    per_device_train_batch_size=6,
    max_completion_length=4,
    use_cpu=True,
    bf16=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
graders = [{"type": "python", "target": length, "isolation": "none"}]
with Orchestrator(policy=ModelPolicy(batch_size=4), graders=graders, out=f"run-{rank}") as engine:
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=settings,
        train_dataset=Dataset.from_list([{"id": n, "prompt": "Count. " * n} for n in range(1, 7)]),
        rollout_func=RolloutFunc(engine),
        reward_funcs=rollout_reward,
    )
    trainer.train()
Path(f"log-{rank}.json").write_text(json.dumps(trainer.state.log_history))
torch.distributed.destroy_process_group()
