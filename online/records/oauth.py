"""Bearer tokens by OAuth's client credentials grant, renewed in time. Errors never show a token or a secret."""

import base64
import http.client
import logging
import math
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ...model.errors import DeepGBMError
from ...model.tls import client_context

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 5.0
_RETRY_SECONDS = 1.0
_RENEWED_AFTER = 0.5  # of a token's life
_UNSTATED_SECONDS = 60.0
_MOST_BYTES = 2**20
_OAUTH_ERRORS = re.compile(rb"invalid_(request|client|grant|scope)|unauthorized_client|unsupported_grant_type")


class TokenError(DeepGBMError):
    pass


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float | None = None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The secret would go with it."""


def granted(flag: str, url: str, client: str, secret: str, scope: str | None) -> tuple[str, float]:
    """A token and its life in seconds, from the server that `flag` names."""
    login = ":".join(map(urllib.parse.quote_plus, (client, secret)))
    form = {"grant_type": "client_credentials"} | ({"scope": scope} if scope else {})
    headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}", "Accept": "application/json"}
    request = urllib.request.Request(url, urllib.parse.urlencode(form).encode(), headers)
    opener = urllib.request.build_opener(_NoRedirects, urllib.request.HTTPSHandler(context=client_context()))
    try:
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            grant = msgspec.json.decode(response.read(_MOST_BYTES), type=_Grant, strict=False)
        return grant.access_token, grant.expires_in or _life_of(grant.access_token)
    except urllib.error.HTTPError as error:
        cause = f"it answers {error.code}"
        with error, suppress(OSError, http.client.HTTPException):
            cause += f", {known[0].decode()}" if (known := _OAUTH_ERRORS.search(error.read(_MOST_BYTES))) else ""
    except OSError as error:
        cause = str(getattr(error, "reason", error))
    except (msgspec.DecodeError, http.client.HTTPException, ValueError):
        cause = "its answer has no access_token"
    raise TokenError(f"no token from {flag}: {cause}")


def _life_of(token: str) -> float:
    with suppress(ValueError, LookupError, TypeError):  # it need not be a JWT
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"] - time.time()
    return _UNSTATED_SECONDS


class Tokens:
    """One token serves all connections, until half of its life is over. If no other comes, it serves to its end."""

    def __init__(self, fetch: Callable[[], tuple[str, float]]) -> None:
        self._fetch, self._lock = fetch, threading.Lock()
        self._token, self._failure = "", ""
        self._renew_at = self._expires = -math.inf

    def current(self) -> str:
        with self._lock:
            if (now := time.time()) >= self._renew_at:
                try:
                    self._token, seconds = self._fetch()
                    self._renew_at, self._expires = now + _RENEWED_AFTER * seconds, now + seconds
                    self._failure = ""
                except TokenError as error:
                    if self._token and not self._failure:
                        log.warning("%s; trying again", error)
                    self._failure, self._renew_at = str(error), time.time() + _RETRY_SECONDS
            if self._failure and time.time() >= self._expires:
                raise TokenError(self._failure)
            return self._token
