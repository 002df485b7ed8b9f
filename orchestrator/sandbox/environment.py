"""The environment variables of a sandbox. None comes from ours."""

import re
import sys
from pathlib import Path

from orchestrator.sandbox.base import Spec

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The same code then does the same on every run, whatever the number of cores.
REPEATABLE = {"LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
NAMED_LIKE_A_SECRET = re.compile(
    r"(?i)(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|(^|_)(AUTH|PASS|PAT))S?(_|$)"
)


def environment(spec: Spec) -> dict[str, str]:
    path = SYSTEM_PATH if spec.root else f"{Path(sys.executable).parent}:{SYSTEM_PATH}"
    return {"PATH": path, "HOME": "/tmp", **REPEATABLE, **spec.env}
