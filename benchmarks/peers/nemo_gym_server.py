"""The resources server that NeMo Gym plays against: it sends the follow-ups, then grades the last reply."""

from typing import Any

import driver
from resources_servers.gymnasium import GymnasiumServer, extract_text


class Sums(GymnasiumServer):
    ray_enabled = False

    async def step(
        self, action: Any, metadata: dict[str, Any], session_id: str | None = None
    ) -> tuple[Any, ...]:
        left = self.session_state.setdefault(session_id, list(metadata["follow_ups"]))
        if left:
            return left.pop(0), 0.0, False, False, {}
        return None, driver.grade(extract_text(action), metadata["answer"]), True, False, {}


if __name__ == "__main__":
    Sums.run_webserver()
