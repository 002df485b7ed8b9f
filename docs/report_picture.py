"""Makes docs/report.png: a sweep on the simulated model, its HTML report, and a screenshot by Chromium.

The "models" are one set of rules with made-up skills, delays and prices. Run: python docs/report_picture.py
"""

import asyncio
import contextlib
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

from orchestrator import Message, Orchestrator, Reply
from orchestrator.testing import SimulatedModel

MODELS = {"large": (2.3, 6.0), "medium": (1.6, 2.0), "small": (0.5, 0.5)}  # skill, price
BENCHMARKS = {"sums": 0.0, "products": 0.9, "fractions": 1.5, "puzzles": 2.4}  # difficulty
STYLES = {"stepwise": "Think step by step.", "direct": "Answer at once."}
TASKS = 150
PICTURE = Path(__file__).with_name("report.png")


def replies(skill: float) -> Callable[[list[Message]], Reply]:
    rng = random.Random(skill)

    def reply(messages: list[Message]) -> Reply:
        prompt, stepwise = messages[-1]["content"], messages[0]["content"] == STYLES["stepwise"]
        benchmark, _, number = prompt.partition(" question ")
        hardness = BENCHMARKS[benchmark] + random.Random(zlib.crc32(prompt.encode())).gauss(0, 1.5)
        right = rng.random() < 1 / (1 + math.exp(hardness - skill - 0.6 * stepwise))
        text = f"The answer is {int(number) + (not right)}."
        return Reply(text, prompt_tokens=220, completion_tokens=rng.randint(60, 200) * (1 + 3 * stepwise))

    return reply


async def sweep(folder: Path, tasks: int = TASKS) -> Path:
    for name in BENCHMARKS:
        rows = [
            {"id": f"{name}-{n}", "prompt": f"{name} question {n}", "answer": n, "level": 1 + n % 3}
            for n in range(tasks)
        ]
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    async with contextlib.AsyncExitStack() as stack:
        variants = {}
        for name, (skill, price) in MODELS.items():
            model = await stack.enter_async_context(SimulatedModel(replies(skill), latency_s=0.04 * skill))
            prices = {"prompt": price, "completion": 4 * price}
            variants[name] = {"policy.base_url": model.base_url, "prices": {"default": prices}}
        engine = Orchestrator(
            out=folder / "simulated-sweep",
            tasks={"path": str(folder / "sums.jsonl")},
            policy={"type": "openai", "model": "simulated", "api_key_env": None},
            graders=[{"type": "numeric"}],
            rollouts_per_task=4,
            concurrency=96,
            variants=variants,
            sweep={
                "tasks.system": STYLES,
                "tasks.path": [str(folder / f"{name}.jsonl") for name in BENCHMARKS],
            },
        )
        await engine.run()
    return engine.out


def main(picture: Path = PICTURE, tasks: int = TASKS) -> None:
    if (chromium := shutil.which("chromium")) is None:
        sys.exit("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run = asyncio.run(sweep(folder, tasks))
        report = [sys.executable, "-m", "orchestrator", "report", run.name, "--html", "report.html"]
        subprocess.run(report, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
                   --disable-component-update --disable-sync --hide-scrollbars --disable-lcd-text
                   --no-proxy-server --window-size=1240,1300""".split()  # noqa: SIM905
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        page = (folder / "report.html").as_uri()
        subprocess.run([chromium, *flags, f"--screenshot={picture}", page], check=True, capture_output=True)
    if pngquant := shutil.which("pngquant"):  # optional: it makes the file a third of the size
        subprocess.run([pngquant, "--force", "--nofs", "--output", picture, picture], check=True)


if __name__ == "__main__":
    main()
