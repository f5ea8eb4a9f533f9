"""Requests to the Hub, on huggingface_hub's session, with a time limit and patience for a 429.

`HfApi` would wait for ever on a Hub that hangs, and gives up at the first 429.
"""

import logging
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants, errors, get_session, hf_hub_download
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,  # whichever one this release of huggingface_hub is built on
    parse_ratelimit_headers,
    tqdm,
)

from .. import __version__
from ..errors import HubError, SetupError

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 600
_IMPATIENT_SECONDS = 5
_CHANGE_SECONDS = 300
_PAUSES_AFTER_FAILURE = (0.25, 1.0)
_SAYS_NO = (
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
    errors.RemoteEntryNotFoundError,
)


class Absent(HubError):
    """A 404, or the 401 that hides a private repository."""

    def __init__(self, message: str, what: type[Exception]) -> None:
        super().__init__(message)
        self.is_definite = what in _SAYS_NO  # if not, a broken proxy may have said it
        self.is_the_repository = what is errors.RepositoryNotFoundError


class Refused(HubError):
    """The Hub's answer to a change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _BarForLargeFiles(tqdm):
    def __init__(self, **options: Any) -> None:
        if (options.get("total") or 0) < 2**20:
            options["disable"] = True
        super().__init__(**options)  # type: ignore[no-untyped-call]


def _response_of(error: BaseException) -> httpx.Response | None:
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def _rate_limit_seconds(response: httpx.Response, attempt: int) -> float:
    if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
        return max(float(retry_after), 0.1 * 2**attempt)
    limit = parse_ratelimit_headers(response.headers)
    return float(limit.reset_in_seconds + 1 if limit and not limit.remaining else 2**attempt)


def _failure(error: Exception) -> HubError:
    hub, response = f"the Hub at {constants.ENDPOINT}", _response_of(error)
    if response is None:
        return HubError(f"{hub} did not answer ({type(error).__name__}: {error})")
    status = response.status_code
    message = f"{hub} answered {status} {response.reason_phrase} for {response.url.path}"
    if isinstance(error, errors.GatedRepoError):
        return HubError(f"{message}: the repository is gated, so ask for access and log in")
    if status == 404 or isinstance(error, _SAYS_NO):
        return Absent(message, type(error))
    return HubError(message + ": check HF_TOKEN, or run `hf auth login`" * (status in (401, 403)))


class Client:
    """One that is not patient fails at once, because its caller has the cache to fall back on."""

    def __init__(self, user_agent: str | None, is_patient: bool) -> None:
        self._is_patient = is_patient
        self._identity: dict[str, Any] = {
            "library_name": "ridgeline",
            "library_version": __version__,
            "user_agent": None if constants.HF_HUB_DISABLE_TELEMETRY else user_agent,
        }
        self.headers = build_hf_headers(**self._identity)
        self.publishers: dict[str, bool] = {}

    def _pause(self, error: Exception, attempt: int, deadline: float) -> float | None:
        """How long to wait before trying again, if at all."""
        response = _response_of(error)
        if response is not None and response.status_code == 429:
            seconds = _rate_limit_seconds(response, attempt)
            if time.monotonic() + seconds > deadline:
                return None
            logging.getLogger("ridgeline").warning(
                "The Hub is limiting requests; trying again in %.0f s", seconds
            )
            return seconds
        may_pass = response is None or response.status_code >= 500
        # huggingface_hub has already tried a download several times.
        if may_pass and not isinstance(error, errors.LocalEntryNotFoundError):
            return next(iter(_PAUSES_AFTER_FAILURE[attempt:]), None)
        return None

    def persist(self, send: Callable[[], T]) -> T:
        deadline, attempts = time.monotonic() + _LONGEST_WAIT_SECONDS, count()
        while True:
            try:
                return send()
            except (httpx.HTTPError, OSError) as error:
                if getattr(error, "filename", None):
                    raise SetupError(
                        f"the package cache cannot be written ({error}): set KERNELS_CACHE"
                    ) from None
                pause = self._pause(error, next(attempts), deadline) if self._is_patient else None
                if pause is None:
                    raise _failure(error) from error
                time.sleep(pause)

    def _get(self, url: str) -> httpx.Response:
        def send() -> httpx.Response:
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            if not self._is_patient:
                timeout = min(timeout, _IMPATIENT_SECONDS)
            response = get_session().get(url, headers=self.headers, timeout=timeout)
            hf_raise_for_status(response)
            return response

        return self.persist(send)

    def ask(self, route: str, read: Callable[[Any], T]) -> T:
        """`read` takes the JSON reply. The pages of a list are joined."""
        return self._read(self._get(f"{constants.ENDPOINT}/api/{route}"), route, read)

    def send(
        self, method: str, route: str, read: Callable[[Any], Any] | None = None, **body: Any
    ) -> Any:
        """A change. It is sent only once, since one whose answer is lost may have been made."""
        headers = {**self.headers, **body.pop("headers", {})}
        url = f"{constants.ENDPOINT}/api/{route}"
        try:
            response = get_session().request(
                method, url, headers=headers, timeout=_CHANGE_SECONDS, **body
            )
            hf_raise_for_status(response)
        except (httpx.HTTPError, ValueError) as error:
            if (answer := _response_of(error)) is None:
                raise _failure(error) from error
            said = getattr(error, "server_message", None)
            message = str(_failure(error)) + f" ({said})" * bool(said)
            raise Refused(message, answer.status_code) from error
        return read and self._read(response, route, read)

    def _read(self, response: httpx.Response, route: str, read: Callable[[Any], T]) -> T:
        try:
            reply = response.json()
            while url := response.links.get("next", {}).get("url"):
                response = self._get(url)
                reply += response.json()
            return read(reply)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise HubError(
                f"the Hub at {constants.ENDPOINT} gave a reply that makes no sense for {route}"
            ) from error

    def download(self, root: Path, repo_id: str, repo_type: str, commit: str, path: str) -> None:
        self.persist(
            lambda: hf_hub_download(
                repo_id,
                path,
                repo_type=repo_type,
                revision=commit,
                cache_dir=root,
                tqdm_class=_BarForLargeFiles,
                **self._identity,
            )
        )
