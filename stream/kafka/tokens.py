"""Tokens for SASL OAUTHBEARER, from an OAuth server or from AWS's signer. Errors never show a token or a secret."""

import asyncio
import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any, Protocol

import aiokafka.abc
import aiokafka.errors
import kafka.errors
from kafka.net.sasl.oauth import AbstractTokenProvider
from pydantic import SecretStr

from ...model.extras import extra
from ...online.records.oauth import TokenError, Tokens, granted
from ...online.records.settings import pairs_in


class Login(Protocol):
    """Those of the Kafka settings that say where tokens come from."""

    broker: str
    sasl_mechanism: str | None
    sasl_username: str | None
    sasl_password: SecretStr | None
    sasl_token_url: str | None
    sasl_scope: str | None
    sasl_extensions: str | None


def _from_oauth_server(settings: Login) -> tuple[str, float]:
    """A token and its life in seconds, by the client credentials grant."""
    assert settings.sasl_token_url and settings.sasl_username and settings.sasl_password
    secret = settings.sasl_password.get_secret_value()
    return granted("--sasl-token-url", settings.sasl_token_url, settings.sasl_username, secret, settings.sasl_scope)


def _from_aws(settings: Login) -> tuple[str, float]:
    """A token and its life in seconds, signed for the region in the broker's name or else in the environment."""
    signer = extra("aws_msk_iam_sasl_signer.MSKAuthTokenProvider", "msk")
    named = re.search(r"\.kafka(?:-serverless)?\.([a-z\d-]+)\.amazonaws\.com", settings.broker)
    region = named[1] if named else os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        raise TokenError("AWS_MSK_IAM needs AWS_REGION, since the broker's name has no region")
    try:
        token, expires_ms = signer.generate_auth_token(region)
    except Exception as error:  # any of botocore's, or an AttributeError if there are no credentials
        raise TokenError(f"AWS's signer gave no token ({type(error).__name__}); check the AWS credentials") from None
    return token, expires_ms / 1000 - time.time()


class SaslTokens(Tokens):
    def __init__(self, settings: Login) -> None:
        source = _from_aws if settings.sasl_mechanism == "AWS_MSK_IAM" else _from_oauth_server
        super().__init__(functools.partial(source, settings))
        self.extensions = pairs_in(settings.sasl_extensions)


tokens_for: Callable[[Any], SaslTokens] = functools.cache(SaslTokens)  # one for each set of settings


class AsyncProvider(aiokafka.abc.AbstractTokenProvider):
    """For aiokafka, which tries again after an error of the connection."""

    def __init__(self, tokens: SaslTokens) -> None:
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

    def __init__(self, tokens: SaslTokens) -> None:
        self._tokens = tokens

    def token(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        try:
            return self._tokens.current()
        except TokenError as error:
            raise kafka.errors.KafkaConnectionError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        return self._tokens.extensions
