"""The `episode` grader's section of a job file. Reading it loads no network code."""

from typing import Literal

from orchestrator.grading.base import GraderSection, Resources, StagedGrader


class EpisodeGraderConfig(GraderSection):
    """The server's address, token and deadlines are those of the job's `http` environment."""

    type: Literal["episode"]

    needs_environment = True

    def build(self, resources: Resources) -> StagedGrader:
        from orchestrator.environments.http.grader import EpisodeGrader

        return EpisodeGrader(self.label, resources)
