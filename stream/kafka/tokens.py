"""Tokens for SASL OAUTHBEARER, from an OAuth server or from AWS's signer. Errors never show a token or a secret."""

import asyncio
import base64
import functools
import http.client
import logging
import math
import os
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from contextlib import suppress

import aiokafka.abc
import aiokafka.errors
import kafka.errors
import msgspec
from kafka.net.sasl.oauth import AbstractTokenProvider

from ...model.errors import DeepGBMError
from ...model.extras import extra
from ..settings import KafkaSettings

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


def _from_oauth_server(settings: KafkaSettings) -> tuple[str, float]:
    """The client credentials grant. Returns the token and its life in seconds."""
    assert settings.sasl_token_url and settings.sasl_username and settings.sasl_password
    login = ":".join(map(urllib.parse.quote_plus, (settings.sasl_username, settings.sasl_password.get_secret_value())))
    form = {"grant_type": "client_credentials"} | ({"scope": settings.sasl_scope} if settings.sasl_scope else {})
    headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}", "Accept": "application/json"}
    request = urllib.request.Request(settings.sasl_token_url, urllib.parse.urlencode(form).encode(), headers)
    try:
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS) as response:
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
    raise TokenError(f"no token from --sasl-token-url: {cause}")


def _life_of(token: str) -> float:
    with suppress(ValueError, LookupError, TypeError):  # it need not be a JWT
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"] - time.time()
    return _UNSTATED_SECONDS


def _from_aws(settings: KafkaSettings) -> tuple[str, float]:
    signer = extra("aws_msk_iam_sasl_signer.MSKAuthTokenProvider", "msk")
    named = re.search(r"\.kafka(?:-serverless)?\.([a-z\d-]+)\.amazonaws\.com", settings.broker)
    if not (region := named[1] if named else os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")):
        raise TokenError("AWS_MSK_IAM needs AWS_REGION, since the broker's name has no region")
    try:
        token, expires = signer.generate_auth_token(region)
    except Exception as error:  # any of botocore's, or an AttributeError if there are no credentials
        raise TokenError(f"AWS's signer gave no token ({type(error).__name__}); check the AWS credentials") from None
    return token, expires / 1000 - time.time()


class Tokens:
    """One token serves all connections, until half of its life is over. If no other comes, it serves to its end."""

    def __init__(self, fetch: Callable[[], tuple[str, float]], extensions: dict[str, str]) -> None:
        self._fetch, self.extensions, self._lock = fetch, extensions, threading.Lock()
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


@functools.cache
def tokens_for(settings: KafkaSettings) -> Tokens:
    source = _from_aws if settings.sasl_mechanism == "AWS_MSK_IAM" else _from_oauth_server
    extensions = dict(pair.split("=", 1) for pair in (settings.sasl_extensions or "").split(",") if pair)
    return Tokens(functools.partial(source, settings), extensions)


class AsyncProvider(aiokafka.abc.AbstractTokenProvider):
    """For aiokafka, which tries again after an error of the connection."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def token(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        try:
            return await asyncio.to_thread(self._tokens.current)
        except TokenError as error:
            raise aiokafka.errors.KafkaConnectionError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        return self._tokens.extensions


class BlockingProvider(AbstractTokenProvider):
    """The same for kafka-python."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    def token(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        try:
            return self._tokens.current()
        except TokenError as error:
            raise kafka.errors.KafkaConnectionError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        return self._tokens.extensions
