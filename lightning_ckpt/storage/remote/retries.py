"""Decides which failed requests to a store are made again, and for how long.

This module does all the retrying. The retries of the stores' libraries give up within seconds, and some draw from
`random`, which would change the training run.
"""

import errno
import itertools
import logging
import math
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from lightning_ckpt.errors import CheckpointError, RefusedError, StoreError

Result = TypeVar("Result")

# An error that is neither known to be transient nor a refusal is retried for this many seconds.
_DOUBTFUL_SECONDS = 2.0
# A store that has never answered is tried for only this many seconds, since its address is most likely wrong.
_UNREACHED_SECONDS = 16.0
# For this many seconds after a request has run out of time, further requests get a single attempt. Otherwise each of a
# load's many reads, and each step of a save's clean-up, would wait for the whole timeout again.
_AFTERMATH_SECONDS = 5.0
_SECONDS_BEFORE_WARNING, _SECONDS_BETWEEN_WARNINGS = 10.0, 120.0

# The clients are optional, so their exceptions are recognized by the names of their classes.
_REFUSALS = re.compile(r"PermissionError|NotImplementedError|Credentials|CredentialUnavailable|Authentication|HostKey")
_NETWORK_FAULTS = re.compile(
    r"Connect|Disconnected|Timeout|EOFError|Payload|IncompleteRead|ResponseStreaming|HTTPClientError|ProxyError"
    r"|ServiceRequestError|ServiceResponseError|TransportError|SSHException"
)

_log = logging.getLogger("lightning_ckpt")
_timeout = 120.0  # This holds for the commands, and for a program that loads without a plugin.


def set_timeout(seconds: float) -> None:
    """Sets for how long a request that starts from now on, in any thread of this process, is retried."""
    global _timeout
    _timeout = seconds


def timeout() -> float:
    """Returns for how many seconds a request is retried."""
    return _timeout


def pauses() -> Iterator[float]:
    """Yields the seconds to wait before each retry. The jitter keeps the ranks from all coming back at once."""
    for pause in itertools.chain((0.25, 0.5, 1.0, 2.0, 4.0), itertools.repeat(8.0)):
        yield pause * secrets.SystemRandom().uniform(0.5, 1.5)


class Retries:
    """Makes the requests to one store, from any thread, and remembers how that store has fared."""

    def __init__(self) -> None:
        self._has_answered = False
        self._gave_up_at = self._warned_at = -math.inf

    def attempt(self, what: str, request: Callable[[], Result], cancelled: threading.Event | None = None) -> Result:
        """Makes a request until it succeeds, and returns its result.

        Args:
            what: Says in a message what was tried, such as "read s3://bucket/a.ckpt".
            request: Makes one attempt.
            cancelled: Ends the retries when it is set.

        Raises:
            FileNotFoundError: The object is not there.
            StoreError: The store has refused, or has failed for as long as we wait.
        """
        start, remaining_pauses, attempts = time.monotonic(), pauses(), 0
        limit = 0.0 if start - self._gave_up_at < _AFTERMATH_SECONDS else _timeout
        while True:
            attempts += 1
            try:
                result = request()
            except CheckpointError:
                raise
            except Exception as error:
                # fsspec's client for web servers calls a file missing whatever has gone wrong.
                if isinstance(error, FileNotFoundError | NotADirectoryError) and not is_transient(error):
                    self._note_answer()
                    raise
                pause, elapsed = next(remaining_pauses, math.inf), time.monotonic() - start
                patience = min(limit, self._patience_with(error))
                if elapsed + pause > patience:
                    if is_transient(error):
                        self._gave_up_at = time.monotonic()
                    effort = f" in {attempts} attempts over {elapsed:.0f} seconds" if attempts > 1 else ""
                    raise failure(what + effort, error) from error
                if elapsed > _SECONDS_BEFORE_WARNING:
                    self._warn(what, error, patience - elapsed)
                if (cancelled or threading.Event()).wait(pause):
                    raise failure(what, error) from error
            else:
                self._note_answer()
                return result

    def _note_answer(self) -> None:
        self._has_answered, self._gave_up_at = True, -math.inf

    def _patience_with(self, error: Exception) -> float:
        if is_transient(error):
            return math.inf if self._has_answered or http_status(error) else _UNREACHED_SECONDS
        return 0.0 if is_refusal(error) else _DOUBTFUL_SECONDS

    def _warn(self, what: str, error: Exception, seconds_left: float) -> None:
        if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            message = "lightning_ckpt: the store fails to %s (%s). Trying again for up to %.0f more seconds."
            _log.warning(message, what, _describe(error), seconds_left)


def failure(what: str, error: Exception) -> StoreError:
    """Builds the error for a request that has failed for good."""
    message = f"The store failed to {what} ({_describe(error)}). Nothing in it has been lost."
    if is_refusal(error):
        return RefusedError(f"{message} Check the credentials, and that they allow listing, reading and writing there.")
    return StoreError(f"{message} Check the network, the endpoint and the credentials.")


def is_transient(error: BaseException) -> bool:
    """Returns whether an error says that the store is busy, is failing inside, or cannot be reached."""
    if is_refusal(error):
        return False
    if status := http_status(error):
        return status in (408, 429) or status >= 500 or isinstance(error, TimeoutError)  # S3's has status 400.
    return _has_class(error, _NETWORK_FAULTS) or any(
        isinstance(cause, socket.gaierror) or getattr(cause, "errno", None) in (errno.ENETUNREACH, errno.EHOSTUNREACH)
        for cause in _causes(error)
    )


def is_refusal(error: BaseException) -> bool:
    """Returns whether the store or its client has refused a request, so that a retry would get the same answer."""
    is_forbidden = str(error).startswith("Forbidden")  # gcsfs keeps no status for this.
    return is_forbidden or http_status(error) in (403, 405, 412, 416, 501) or _has_class(error, _REFUSALS)


def http_status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error, wherever its client keeps that."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        for status in (
            response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,
            getattr(response, "status_code", None),
            *(vars(cause).get(name) for name in ("status_code", "status", "code")),
        ):
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


def _has_class(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(kind.__name__) for cause in _causes(error) for kind in type(cause).__mro__)


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return causes


def _describe(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        error = error.__cause__ or error
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
