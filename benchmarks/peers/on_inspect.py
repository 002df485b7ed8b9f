"""Inspect, with its display, live log, call log and control server off, which makes it quicker."""

from typing import Any

import driver
import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log_sample_summaries
from inspect_ai.model import ChatMessageUser
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver


@solver
def conversation() -> Solver:
    async def converse(state: TaskState, generate: Generate) -> TaskState:
        state = await generate(state)
        for text in state.metadata["follow_ups"]:
            state.messages.append(ChatMessageUser(content=text))
            state = await generate(state)
        return state

    return converse


@scorer(metrics=[mean()])
def last_word() -> Scorer:
    async def grade(state: TaskState, target: Target) -> Score:
        return Score(value=driver.grade(state.output.completion, target.text))

    return grade


def run(job: dict[str, Any]) -> None:
    samples = [
        Sample(row["prompt"], id=row["id"], target=row["answer"], metadata={"follow_ups": row["follow_ups"]})
        for row in driver.read_tasks(job["tasks"])
    ]
    (log,) = inspect_ai.eval(
        inspect_ai.Task(dataset=samples, solver=conversation(), scorer=last_word()),
        model="openai-api/local/stand-in",
        model_base_url=f"{job['url']}/v1",
        model_args={"api_key": "unused"},
        max_connections=job["concurrency"],
        max_samples=job["concurrency"],
        log_dir=job["out"],
        display="none",
        score_display=False,
        log_realtime=False,
        log_model_api=False,
        ctl_server=False,
    )
    driver.stop_the_clock(job)
    if log.error:
        raise SystemExit(log.error.traceback)
    stored = read_eval_log_sample_summaries(log.location)
    driver.hand_in(job, [(str(sample.id), sample.scores["last_word"].value) for sample in stored])


if __name__ == "__main__":
    run(driver.read_job())
