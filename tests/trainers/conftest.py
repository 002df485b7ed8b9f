import pytest

from orchestrator import Refused, Reply, Step


class Twice:
    """Two turns, which earn 1 and then the task's `bonus`."""

    def reset(self, task):
        self.rewards = [1, task.row.get("bonus", 0)]
        return Step()

    def step(self, reply):
        reward = self.rewards.pop(0)
        return Step("Again" if self.rewards else None, reward, done=not self.rewards)


async def policy(messages, held_ids):
    """Reads [10] and samples [20, 2]; then reads [30] too and samples [21, 2]. The prompt asks for faults."""
    asked = messages[0]["content"]
    if "text" in asked:
        return "no ids"
    if len(messages) == 1:
        return Reply("one", prompt_ids=[10], completion_ids=[20, 2], logprobs=[-0.5, -0.25])
    if "fail" in asked:
        raise Refused("no")
    prompt = [11, 30] if "split" in asked else [*held_ids, 30]
    logprobs = [None, -2.0] if "gap" in asked else [-1.0, -2.0]
    stop = "length" if "long" in asked else None
    return Reply("two", prompt_ids=prompt, completion_ids=[21, 2], logprobs=logprobs, stop=stop)


@pytest.fixture
def job(out):
    return {"policy": policy, "environment": Twice, "out": out, "grace_s": 0}
