"""Each agent sees a cue and earns 1 for repeating it. The hare plays two rounds and the tortoise four."""

import random

from orchestrator import Step

ROUNDS = {"hare": 2, "tortoise": 4}


class Cues:
    async def reset(self, task):
        self.round = 0
        return Step(self.show(ROUNDS))

    async def step(self, reply):
        self.round += 1
        rewards = {agent: float(action == self.cues[agent]) for agent, action in reply.action.items()}
        dones = {agent: self.round == ROUNDS[agent] for agent in reply.action}
        info = {"rewards": rewards, "dones": dones}
        return Step(self.show(reply.action), sum(rewards.values()), all(dones.values()), info=info)

    def show(self, agents):
        self.cues = {agent: random.randrange(2) for agent in agents}
        return [{"role": "user", "content": str(self.cues), "data": self.cues}]
