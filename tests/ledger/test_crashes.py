import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("seeds", [range(6), range(6, 12)], ids=str)
def test_the_promises_hold_through_crashes_at_arbitrary_points(tmp_path, seeds):
    # In a process of its own, because it forks, and this one has threads.
    script = Path(__file__).with_name("crash_model.py")
    done = subprocess.run(
        [sys.executable, script, tmp_path, *map(str, seeds)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) >= 20, "too few invocations crashed for this to prove anything"
