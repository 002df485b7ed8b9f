"""The `sagemaker` section. Reading it needs no botocore."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from orchestrator.config.base import OneOrMany, Section, Url


def _endpoint(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or parts.query or parts.fragment or "*" in url:
        raise ValueError("write one whole endpoint, such as https://job-runtime.sagemaker.us-west-2.api.aws")
    return url


AllowedEndpoints = Annotated[list[Annotated[Url, AfterValidator(_endpoint)]], Field(min_length=1), OneOrMany]


class SageMakerConfig(Section):
    allowed_endpoints: AllowedEndpoints | None = None
