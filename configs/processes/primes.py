"""The policy estimates how many primes lie below a number. The environment counts them, the slow way."""

import math
import re

from orchestrator import Message, Reply, Step, Task


async def estimate(messages: list[Message]) -> str:
    limit = int(re.findall(r"\d+", messages[-1]["content"])[-1])
    return str(round(limit / (math.log(limit) - 1)))


class CountPrimes:
    def reset(self, task: Task) -> str:
        self.limit = task.row["below"]
        return f"Reply with a number alone. How many primes are there below {self.limit}?"

    def step(self, reply: Reply) -> Step:
        count = sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(2, self.limit))
        guess = int(reply.text) if re.fullmatch(r"[0-9]{1,9}", reply.text.strip()) else 0
        return Step(reward=max(0.0, 1 - abs(guess - count) / count), done=True)
