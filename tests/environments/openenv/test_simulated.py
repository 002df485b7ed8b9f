import aiohttp
import pytest

from orchestrator.errors import Fault
from orchestrator.types import Reply, Step, Task


@pytest.mark.parametrize("seed", range(5))
async def test_a_binary_search_wins(simulated, build, seed):
    game = await simulated()
    session = await build(game, instructions=False).open()
    assert await session.reset(Task(id="t", reset={"seed": seed})) == Step("Guess my number from 1 to 100.")
    low, high = 1, 100
    while not (step := await session.step(Reply(str(guess := (low + high) // 2)))).done:
        assert step.reward == 0
        narrowed = {f"{guess} is too low.": (guess + 1, high), f"{guess} is too high.": (low, guess - 1)}
        low, high = narrowed[step.observation]
    assert step == Step(f"{guess} is right.", 1.0, True)
    assert (await session.state())["secret"] == guess == game.secret_for(seed)


async def test_a_game_ends_after_seven_valid_guesses(simulated, build):
    game = await simulated()
    session = await build(game).open()
    for _ in range(2):
        await session.reset(Task(id="t"))
        assert "valid integer" in (await session.step(Reply('{"guess": "many"}'))).observation
        assert [(await session.step(Reply("0"))).done for _ in range(7)] == [False] * 6 + [True]
    assert (game.episodes, game.steps, game.peak_sessions) == (2, 14, 1)


async def test_faults_come_in_both_kinds(simulated, build):
    game = await simulated(fault_rate=1, latency_s=0.001)
    environment = build(game)
    kinds = []
    for _ in range(2):
        session = await environment.open()
        await session.reset(Task(id="t"))
        with pytest.raises(Fault) as caught:
            await session.step(Reply("50"))
        await session.close()
        kinds.append(caught.value.kind)
    assert kinds == ["execution_error", "connection"]
    assert (game.faults, game.open_sessions) == (2, 0)


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        ("{", "INVALID_JSON"),
        ("[]", "SESSION_ERROR"),
        ('{"type": "dance"}', "UNKNOWN_TYPE"),
        ('{"type": "reset", "data": 1}', "VALIDATION_ERROR"),
        ('{"type": "step", "data": {"guess": 1}}', "EXECUTION_ERROR"),
    ],
)
async def test_bad_frames_get_openenvs_error_codes(simulated, sent, code):
    game = await simulated()
    async with aiohttp.ClientSession(game.url) as client, client.ws_connect("/ws") as socket:
        await socket.send_str(sent)
        assert (await socket.receive_json())["data"]["code"] == code
        assert await (await client.get("/health")).json() == {"status": "healthy"}
