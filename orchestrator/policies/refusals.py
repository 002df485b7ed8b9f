"""Sorts a model server's errors into retry, fail this rollout and stop the run, whichever API it speaks.

Servers disagree about statuses, so the body's words are read first.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.errors import Fault, Refused, StopRun
from orchestrator.util import lazy, net


def _any_of(*patterns: str) -> re.Pattern[str]:
    """A space stands for whatever joins words in a sentence or in a code: a space, `_`, `-` or nothing."""
    return lazy.pattern("|".join(patterns).replace(" ", "[ _-]?"), re.IGNORECASE)


_OVERFLOW = _any_of(
    r"(maximum|exceed\w*|(long|larg|great)er than|too (long|large)|fit)\b[^:\n]{0,60}context\b",
    r"(max(imum)?|exceed) (context|(model|prompt|input|sequence) len)",
    r"context (length|window|size|limit).{0,40}(exceed|not enough|too small|full)|context.{0,8}overflow",
    r"(prompt|input|conversation|messages?)( is| are| was)? too (long|large)|request too large",
    r"(prompt|input|message|total|sequence)[^.\n]{0,40}(token|length)[^.\n]{0,60}(exceed|too long|must be <)",
    r"(prompt|input)\w*.{0,20}(exceed|must have less than).{0,60}(token|length)",
    r"too many (input |prompt |total )?(text )?tokens|token limit exceeded|exceed\w*.{0,20}token limit",
    r"max\w* tokens must be at least 1, got (-|0)|reduce the length of|range of input length",
    r"(上下文|输入|prompt).{0,20}(超长|过长|超过|超出)|超[过出].{0,20}(上下文|最大长度)",
)
_OUTPUT = _any_of(
    r"(?<!max_)(output|completion) (token|length|limit)",
    r"max\w* tokens[^\n]{0,40}(exceed|too (large|high)|(larg|great)er than)",
)
_INPUT = _any_of(
    r"context|prompt|(?<!invalid\s)input(?!\svalidation)|messages|conversation|total|sequence|model len"
)
"""A complaint about `_OUTPUT` that names none of these is about the job's setting, whatever the prompt."""
_SERVERS_TROUBLE = _any_of(
    r"context size has been exceeded",  # llama.cpp's, when calls that share its cache fill it between them
    r"context (deadline|cancel)",  # a timeout, in the words of a server that is written in Go
    r"out of memory",
)
_BAD_KEY = _any_of(r"(invalid|incorrect) api key|api key (not valid|expired|invalid)")
_NO_MODEL = _any_of(r"model not found|invalid model name|model\s\S+\sdoes not exist")
_NO_IMAGES = _any_of(r"image input is not supported")
FILTERED = _any_of(
    r"content (filter|policy|management)|moderation|usage (guidelines|polic)|safety|prohibited|guardrail",
    r"inappropriate|data inspection|content exists risk|敏感",
)

# The first that matches decides, since throttles borrow the words for spent credit, and the reverse.
_LIMITS = (
    ("too_large", _any_of(r"request too large.{0,200}(per min|\bTPM\b)")),
    ("throttled", _any_of(r"in flight|try again in \d")),
    # A daily quota comes with a suggested wait of seconds, which would never be enough.
    ("spent", _any_of(r"per (day|month)|(daily|weekly|monthly).{0,30}(limit|quota)")),
    (
        "spent",
        _any_of(
            r"(insufficient|not enough|no|out of|more|negative) (account )?(balance|credit|funds)",
            r"(balance|credits?)\b.{0,30}(too low|insufficient|not enough|exhausted|depleted|used up)",
            r"credit balance|(spend(ing)?|billing|hard|credit) (limit|cap)|specified api usage limit",
            r"budget (has been )?exceeded|exceeded budget|arrear|recharge|billing not active",
            r"free (allocated quota|tier.{0,30}exhausted)|余额不足|欠费|充值|额度(不足|已用)",
        ),
    ),
    (
        "throttled",
        _any_of(
            r"per (min|sec)|\b([TR]PM|QP[SM])\b|#token-limit|allocated quota|throttl|resource exhausted",
            r"retry (in|after) \d|concurren\w+ (limit|request)|too many concurrent|please wait",
        ),
    ),
    ("spent", _any_of(r"insufficient (user )?quota|exceeded (your )?current quota")),
    (
        "throttled",
        _any_of(r"rate limit|too many requests|(requests?|rate) too (fast|high)|频繁|频率|限流|并发"),
    ),
)


class Server(NamedTuple):
    """What an error's advice needs to know about the job."""

    url: str
    model: str
    key_advice: str


def classify(status: int, headers: Mapping[str, str], body: bytes, server: Server) -> Fault | None:
    """The fault, or None if the prompt and its token limit do not fit the context.

    A 403 may be about this prompt alone, so it is `Refused`. The caller's probe tells.
    """
    error = net.error_body(body)
    if inside := status == 200:  # an error inside a 200 or inside a stream names its own status
        code = str(error.get("code"))
        status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else 500
    signs, said = _signs(error), net.status_line(status, server.url, error)

    limit = next((name for name, words in _LIMITS if words.search(signs)), None)
    if limit == "too_large":
        return Refused(said, kind="bad_request")
    if limit == "throttled" and status not in (401, 407):
        return net.retry_fault(status if status in net.OVERLOADED else 429, headers, said)
    if limit == "spent" or status == 402:
        return StopRun(f"{said}. The quota or credit is spent.", kind="quota")
    if status == 407:
        return StopRun(f"{said}. Check the user and password in HTTP_PROXY.", kind="auth")
    if status == 401 or _BAD_KEY.search(signs):
        return StopRun(f"{said}. {server.key_advice}", kind="auth")
    other_cause = _SERVERS_TROUBLE.search(signs) or (_OUTPUT.search(signs) and not _INPUT.search(signs))
    if status not in net.OVERLOADED and _OVERFLOW.search(signs) and not other_cause:
        return None
    if status < 400 or status in (404, 405) or (status < 500 and _NO_MODEL.search(signs)):
        advice = f"Check model ({server.model!r}) and base_url, which usually ends in /v1."
        return StopRun(f"{said}. {advice}", kind="not_found")
    if (status in (400, 403, 422, 451) or (inside and status == 500)) and FILTERED.search(signs):
        return Refused(said, kind="content_filter")
    if status == 403:
        return Refused(said, kind="auth")
    if _NO_IMAGES.search(signs):
        return Refused(said, kind="bad_request")

    hint = headers.get("x-should-retry")
    if hint == "true" or (hint != "false" and (status in (409, 425) or net.is_transient(status))):
        return net.retry_fault(status, headers, said)
    return Refused(said, kind="server_error" if status >= 500 else "bad_request")


def _signs(error: Mapping[str, Any]) -> str:
    """The server's own words, one field to a line. The prompt, which some errors quote, must not decide."""
    message, metadata = error["message"], error.get("metadata")
    if isinstance(detail := error.get("detail"), list):  # FastAPI's, with the input beside each complaint
        message = " ".join(str(item.get("msg")) for item in detail if isinstance(item, dict))
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None  # behind a gateway
    fields = (error.get("type"), error.get("code"), error.get("status"), error.get("details"), upstream)
    return "\n".join(str(field)[:4000] for field in (message, *fields) if field)
