"""The `rollout` command against the real `openenv` server."""

import json
import math
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(300)

POLICY = Path(__file__).with_name("walk_policy.py")
TASKS = [{"id": f"goal-{goal}", "reset": {"goal": goal}} for goal in range(1, 13)]
GRADER = """
import json

def score(trajectory):
    with open("graded.jsonl", "a") as graded:
        turns = [[turn.reward, "invalid_action" in turn.info] for turn in trajectory.turns]
        graded.write(json.dumps({"state": trajectory.state, "turns": turns}) + "\\n")
    return trajectory.state["step_count"]
"""


def settings(walk, player="play", **more):
    return {
        "policy": {"type": "python", "target": f"{POLICY}:{player}"},
        "environment": {"type": "openenv", "url": walk.url},
        "concurrency": 16,
        "max_failure_rate": 0,
        **more,
    }


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def strides(row):
    """Moves from -1, where the detour ends, to the goal."""
    return math.ceil((int(row["task_id"].removeprefix("goal-")) + 1) / 3)


def assert_all_scored_exactly(rows, samples):
    planned = [(task["id"], sample) for task in TASKS for sample in range(samples)]
    assert sorted((row["task_id"], row["sample"]) for row in rows) == sorted(planned)
    for row in rows:
        assert (row["status"], row["stop_reason"]) == ("scored", "done"), row["error"]
        assert row["reward"] == -1 + 0.25 * (strides(row) - 1) + 1
        assert sum(message["role"] == "assistant" for message in row["messages"]) == 4 + strides(row)


def test_episodes_queue_for_fewer_slots_than_our_concurrency(walk, job):
    rows = job.run(TASKS, **settings(walk, rollouts_per_task=4))

    assert_all_scored_exactly(rows, samples=4)
    prompts = lines(job.folder / "prompts.jsonl")
    assert len(prompts) == sum(4 + strides(row) for row in rows), "an episode was played twice"
    assert "hidden" not in json.dumps(prompts)
    seen = [message["content"] for message in rows[0]["messages"] if message["role"] == "user"]
    assert '"enum":["left","right","stay"]' in seen[0]
    assert "metadata" not in seen[0]
    assert seen[1].startswith("Invalid action: the reply holds no valid JSON object")
    assert seen[2] == "Invalid action: distance: Input should be less than or equal to 3"
    assert json.loads(seen[3]).keys() == {"position", "goal", "scenery"}


def test_graders_get_the_state_and_sessions_are_reused(walk, job):
    (job.folder / "grader.py").write_text(GRADER)
    rows = job.run(TASKS, **settings(walk, graders=[{"type": "python", "target": "grader.py:score"}]))

    assert [row["reward"] for row in rows] == [2 + strides(row) for row in rows]
    graded = lines(job.folder / "graded.jsonl")
    assert len(graded) == len(TASKS)
    for record in graded:
        assert record["state"]["note"] == "hidden-state"
        assert record["turns"][:4] == [[None, True], [None, True], [-1, False], [None, False]]
    assert max(record["state"]["resets"] for record in graded) > 1


def test_a_group_faces_one_problem(walk, job):
    rows = job.run([{"id": f"t{i}"} for i in range(8)], **settings(walk, rollouts_per_task=3))

    openings = {(row["task_id"], row["messages"][0]["content"]) for row in rows}
    assert (len(rows), len(openings)) == (24, 8)
    assert len({opening for _, opening in openings}) > 1


def test_a_five_megabyte_observation_arrives_whole(walk, job):
    task = {"id": "wide", "reset": {"goal": 5, "moves": 1, "scenery": 5_000_000}}
    (row,) = job.run([task], **settings(walk))

    assert row["reward"] == -1
    assert row["messages"][0]["content"].count("~") == 5_000_000


def test_a_bug_in_the_environment_is_a_failure_and_not_a_reward(walk, job):
    tasks = [{"id": str(bug), "reset": {"goal": 2, "broken": bug}} for bug in ("raises", "pydantic", None)]
    rows = {row["task_id"]: row for row in job.run(tasks, **settings(walk, max_failure_rate=0.9))}

    assert rows["None"]["reward"] == 0
    for bug, kind, words in (
        ("raises", "execution_error", "the bridge is out"),
        ("pydantic", "validation_error", "position"),
    ):
        assert (rows[bug]["status"], rows[bug]["reward"]) == ("failed", None)
        assert rows[bug]["error"]["kind"] == kind
        assert words in rows[bug]["error"]["message"]


def test_a_run_survives_the_server_being_killed_and_restarted(walk, job):
    job.begin(TASKS, **settings(walk, "play_with_pause", rollouts_per_task=4))
    job.wait_until((job.folder / "paused").exists)
    walk.kill()
    (job.folder / "resume").touch()
    walk.start()
    rows = job.finish()

    assert_all_scored_exactly(rows, samples=4)
    calls = len(lines(job.folder / "prompts.jsonl"))
    assert calls > sum(4 + strides(row) for row in rows), "no episode was cut short by the kill"
