"""Stands in for `docker`: records each call in $DOCKER_CALLS, and for `run` serves the example game."""

import json
import os
import sys
from pathlib import Path

with Path(os.environ["DOCKER_CALLS"]).open("a") as calls:
    calls.write(json.dumps({"arguments": sys.argv[1:], "secret": os.environ.get("GAME_KEY")}) + "\n")
if sys.argv[1] == "run":
    port = sys.argv[sys.argv.index("--publish") + 1].split(":")[1]
    game = Path(__file__).parents[3] / "configs/http-environment/server.py"
    os.execv(sys.executable, [sys.executable, game, port])
