"""Retry the hub's transient failures, and explain the others in one line."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from ggrt.errors import GgrtError, InputError, ModelError, use

Result = TypeVar("Result")

# The hub counts requests in windows of five minutes, so this outlasts any one of its limits.
MOST_WAIT_SECONDS = 360
_BACKOFF_SECONDS = (1, 2, 4, 8)  # before each new try, if the hub does not say how long to wait
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}


class HubUnavailableError(ModelError):
    """The hub could not be reached or would not answer. Nothing is known to be wrong with the model."""


class Retries:
    """The waiting that one request is allowed: `MOST_WAIT_SECONDS` in all, or none if not `patient`."""

    def __init__(self, *, patient: bool = True) -> None:
        self._seconds_left = MOST_WAIT_SECONDS if patient else 0
        self._backoff = iter(_BACKOFF_SECONDS)

    def call(self, request: Callable[[], Result]) -> Result:
        """Make a request until it succeeds, or fails in a way that is not worth waiting out."""
        while True:
            try:
                return request()
            except Exception as error:
                if not self.wait_after(error):
                    raise

    def wait_after(self, error: Exception, *, connected: bool = False) -> bool:
        """Sleep, and return True, if a request that failed with `error` is worth another try.

        A network that fails is tried again only if it has just been `connected`. Otherwise there is none.
        """
        from huggingface_hub import errors
        from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

        match error:
            case errors.HfHubHTTPError() if (status := error.response.status_code) in _TRANSIENT_STATUSES:
                cause = f"the hub is busy (status {status})"
                seconds = _seconds_asked(error.response.headers) or next(self._backoff, None)
            case httpx.TransportError() | ConnectionError() if connected:
                cause, seconds = "the connection to the hub broke", next(self._backoff, None)
            case _:
                return False
        if seconds is None or seconds > self._seconds_left:
            return False
        logging.getLogger("ggrt").warning("%s; trying again in %d s", cause, seconds)
        time.sleep(seconds)
        self._seconds_left -= seconds
        return True


def _seconds_asked(headers: Mapping[str, str]) -> int:
    """Read the wait from Retry-After, in seconds or as a date, or from the hub's RateLimit. 0 means none."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    asked = headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return int(asked)
    if date := parsedate_tz(asked):
        return max(0, math.ceil(mktime_tz(date) - time.time()))
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds + 1 if limit and not limit.remaining else 0  # its seconds are rounded down


@contextmanager
def explaining(repository: str) -> Iterator[None]:
    """Turn what goes wrong between the hub and its cache into one of ggrt's errors."""
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise _explain(repository, error) from None


def _explain(name: str, error: Exception) -> GgrtError:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    match error:
        case errors.GatedRepoError():
            return ModelError(
                f"{name} is gated", "accept its terms on the hub, then set HF_TOKEN to your token"
            )
        case errors.RepositoryNotFoundError():
            return ModelError(f"{name} is not on the hub", "check the name, or set HF_TOKEN if it is private")
        case errors.HfHubHTTPError():
            status, seconds = error.response.status_code, _seconds_asked(error.response.headers)
            when = f"in {math.ceil(seconds / 60):,} min" if seconds else "later"
            remedy = (
                f"try again {when}"
                if status in (408, 429) or status >= 500
                else "check the name and HF_TOKEN"
            )
            return HubUnavailableError(f"the hub answered a request for {name} with status {status}", remedy)
        case errors.OfflineModeIsEnabled():
            return HubUnavailableError(
                f"cannot ask for {name} while --offline or HF_HUB_OFFLINE is set", "run once without that"
            )
        case httpx.HTTPError() | ConnectionError() | TimeoutError():
            return HubUnavailableError(
                f"cannot reach the hub to get {name}",
                "check the network",
                use("name a file with", model_path=None),
            )
        case OSError(errno=int()):
            return InputError(
                f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}",
                "free some space or set HF_HUB_CACHE to another folder",
            )
    return HubUnavailableError(f"the download of {name} failed with {str(error)!r:.200}", "try again")
