"""Failed Hub requests: which are retried, and how the others are described."""

import json
import time
from collections.abc import Callable
from typing import Any

from huggingface_hub.utils import httpx, parse_ratelimit_headers

from ..errors import ContrastiveError, get_first_line
from ..log import logger

BACKOFF_SECONDS = (1, 2, 4, 8, 16, 32)
_MAX_DELAY_SECONDS = 600
# 412 means that the branch changed after it was read, so the commit is prepared again.
_TRANSIENT_STATUS_CODES = (408, 412, 429, *range(500, 600))
# The client parses the card validation response before checking its status, so a gateway's HTML is a JSONDecodeError.
_TRANSIENT_ERRORS = (
    httpx.TimeoutException,
    httpx.ReadError,
    httpx.WriteError,
    httpx.RemoteProtocolError,
    json.JSONDecodeError,
)


def call_with_retries[T](function: Callable[[], T]) -> T:
    """Call `function`, which must be idempotent, with exponential backoff after each transient error.

    The client retries file transfers and listings, but not commits, card validation or repository creation.
    """
    for backoff_seconds in BACKOFF_SECONDS:
        try:
            return function()
        except Exception as error:  # The client raises its own exception types, its HTTP library's, and ValueError.
            response = _find_response(error)
            is_transient_status = response is not None and response.status_code in _TRANSIENT_STATUS_CODES
            if not (is_transient_status or isinstance(error, _TRANSIENT_ERRORS)):
                raise
            delay_seconds = min(max(backoff_seconds, _get_requested_delay(response)), _MAX_DELAY_SECONDS)
            logger.info(f"A Hub request failed: {describe_error(error)}. Retrying in {delay_seconds} s.")
            time.sleep(delay_seconds)
    return function()


def describe_error(error: BaseException) -> str:
    """Return the status code and every line of the Hub's message, or else the first line of `error`."""
    if isinstance(error, ContrastiveError):
        return str(error)
    if (response := _find_response(error)) is None:
        return get_first_line(error)
    if hasattr(error, "response"):
        return f"{response.status_code} {getattr(error, 'server_message', None) or get_first_line(error)}"
    # The client wraps the rejection of a card, and keeps only some fields of the response in its own message.
    summary = get_first_line(error)
    return f"{response.status_code} {summary}\n{getattr(error.__cause__, 'server_message', None) or ''}".strip()


def _find_response(error: BaseException) -> Any:
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _get_requested_delay(response: Any) -> int:
    """Return the seconds that the response's `RateLimit` or `Retry-After` header specifies, or 0."""
    if response is None:
        return 0
    if (rate_limit := parse_ratelimit_headers(response.headers)) and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds + 1
    retry_after = response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0
