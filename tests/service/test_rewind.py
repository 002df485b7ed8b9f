import asyncio

import pytest

from orchestrator import ConfigError
from support import until


async def test_a_rewind_ends_the_call_under_way_and_gives_fresh_results(service):
    client = await service.start(training={"select": "informative"})
    first = [await client.collect(groups=2, policy_version=version) for version in range(2)]
    await client.evaluate(policy_version=2)
    service.model.held, service.model.asked = set(range(8)), []
    waiting = asyncio.create_task(client.collect(groups=2, policy_version=2))
    await until(lambda: service.model.asked)
    with pytest.raises(ConfigError, match="playing at 2"):
        await client.evaluate(policy_version=1)
    restarted = await service.client()
    await restarted.rewind(1)
    waiting.cancel()
    await asyncio.gather(waiting, return_exceptions=True)
    await client.__aexit__(None, KeyboardInterrupt())
    await restarted.rewind(1)  # the first client may have asked again meanwhile
    service.model.held = set()
    again = await restarted.collect(groups=2, policy_version=1)
    assert not again.repeated and [g.task.id for g in again.groups] == [g.task.id for g in first[1].groups]
    assert {group.reason for group in again.dropped_groups} == {"rewound"}
    assert again.stats.flat()["grader_means/numeric"] == 1
    assert not (await restarted.evaluate(policy_version=2)).repeated
    with pytest.raises(ConfigError, match="parameter named `sampling`"):
        await restarted.evaluate(policy_version=2, sampling={"temperature": 0})
