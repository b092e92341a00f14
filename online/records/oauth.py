"""Bearer tokens by OAuth's client credentials grant (RFC 6749), renewed in time. No error shows a token or secret."""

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
_TIMEOUT_SECONDS = 5.0  # it trades patience with a slow server against how long each connection waits for a token
_RETRY_SECONDS = 1.0  # after a failure, so that not every connection asks a failing server again
_RENEWED_AFTER = 0.5  # of a token's life, which leaves the rest to outlast an outage
_UNSTATED_LIFE_SECONDS = 60.0  # for a token that gives no expiry; it trades requests against using an expired one
_MOST_REPLY_BYTES = 2**20  # it bounds the memory if the address is not a token server's
_OAUTH_ERRORS = re.compile(rb"invalid_(request|client|grant|scope)|unauthorized_client|unsupported_grant_type")


class TokenError(DeepGBMError):
    pass


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float | None = None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Follow no redirect, since the secret would go with it."""


def granted(flag: str, url: str, client: str, secret: str, scope: str | None) -> tuple[str, float]:
    """Ask the server at `url` for a token. Returns it and its life in seconds. A `TokenError` names `flag`."""
    login = ":".join(map(urllib.parse.quote_plus, (client, secret)))
    form = {"grant_type": "client_credentials"}
    if scope:
        form["scope"] = scope
    headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}", "Accept": "application/json"}
    request = urllib.request.Request(url, urllib.parse.urlencode(form).encode(), headers)
    opener = urllib.request.build_opener(_NoRedirects, urllib.request.HTTPSHandler(context=client_context()))
    try:
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            grant = msgspec.json.decode(response.read(_MOST_REPLY_BYTES), type=_Grant, strict=False)
        return grant.access_token, grant.expires_in or _life_of(grant.access_token)
    except urllib.error.HTTPError as error:
        cause = _cause_of_refusal(error)
    except OSError as error:
        cause = str(getattr(error, "reason", error))
    except (msgspec.DecodeError, http.client.HTTPException, ValueError):
        cause = "its answer has no access_token"
    raise TokenError(f"no token from {flag}: {cause}")


def _cause_of_refusal(reply: urllib.error.HTTPError) -> str:
    """The reply's status, and its error code if that is one of OAuth's. The rest of it might hold a secret."""
    with reply, suppress(OSError, http.client.HTTPException):
        if code := _OAUTH_ERRORS.search(reply.read(_MOST_REPLY_BYTES)):
            return f"it answers {reply.code}, {code[0].decode()}"
    return f"it answers {reply.code}"


def _life_of(token: str) -> float:
    """The seconds until a JWT expires, by its `exp` claim. Any other token gets a short life."""
    with suppress(ValueError, LookupError, TypeError):
        claims = base64.urlsafe_b64decode(token.split(".")[1] + "==")
        return msgspec.json.decode(claims)["exp"] - time.time()
    return _UNSTATED_LIFE_SECONDS


class Tokens:
    """One token serves all connections, until half of its life is over. If no other comes, it serves to its end."""

    def __init__(self, fetch: Callable[[], tuple[str, float]]) -> None:
        """`fetch` gives a new token and its life in seconds, or raises `TokenError`."""
        self._fetch = fetch
        self._lock = threading.Lock()
        self._token = ""
        self._failure = ""  # why the last renewal failed, if it did
        self._renew_at = -math.inf
        self._expires_at = -math.inf

    def current(self) -> str:
        """The token, renewed first if that is due. Raises `TokenError` if it has expired and no other comes."""
        with self._lock:
            if time.time() >= self._renew_at:
                self._renew()
            if self._failure and time.time() >= self._expires_at:
                raise TokenError(self._failure)
            return self._token

    def _renew(self) -> None:
        """Fetch a new token. If that fails, keep the old one, and set a time to try again."""
        asked_at = time.time()
        try:
            self._token, life_seconds = self._fetch()
        except TokenError as error:
            if self._token and not self._failure:
                log.warning("%s; trying again", error)
            self._failure = str(error)
            self._renew_at = time.time() + _RETRY_SECONDS
        else:
            self._failure = ""
            self._renew_at = asked_at + _RENEWED_AFTER * life_seconds
            self._expires_at = asked_at + life_seconds
