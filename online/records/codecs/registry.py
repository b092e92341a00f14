"""A client of a schema registry, by Confluent's HTTP API.

A subject names the versions of one schema, such as `clicks-value`. A context is a namespace of subjects and ids, and
stands before a subject's name, as in `:.staging:clicks-value`. A `ValueError` says that a schema cannot be had, so its
records are dead letters. A `RegistryError` says that the registry gave no such answer.
"""

import base64
import http.client
import json
import re
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ....model.errors import DeepGBMError, RegistryError
from ....model.tls import client_context
from ..oauth import TokenError, Tokens, granted
from ..settings import RegistrySettings, pairs_in

_TIMEOUT_SECONDS = 10  # it trades patience with a slow registry against how soon an outage is seen
_MOST_REPLY_BYTES = 2**24  # it bounds the memory if the address is not a registry's
_MAX_REFERENCE_DEPTH = 32  # schemas; it ends a circle of references
_GUID_BYTES = 16

# Error codes in a reply's body.
_NO_SUCH_SCHEMA = (40403,)
_NO_SUCH_SUBJECT = (40401, 40402)
# HTTP statuses.
_UNAUTHORIZED = 401
_FORBIDDEN = 403
_NOT_FOUND = 404
_REFUSED_SCHEMA = (409, 422)
_NOT_TOLD = (403, 404, 405, 501)  # by a registry that does not list a schema's versions, or not to this login

_UNKNOWN = "the registry has no such schema"
_BUILT_IN = "confluent/", "google/protobuf/", "google/type/"
_CONTEXT = re.compile(r":\.[^:]+:")  # before a subject that is not in the default context


class _Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class _Reply(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_Reference] | None = None
    subject: str | None = None


class _Version(msgspec.Struct):
    subject: str


@dataclass(frozen=True)
class Registered:
    """A schema from the registry, with those that it refers to."""

    schema_type: str
    text: str
    references: tuple["Registered", ...] = ()
    name: str = ""  # by which another schema refers to it

    def dependencies(self) -> list["Registered"]:
        """All schemas that this one refers to at any depth: each once, and after those that it needs."""
        ordered: list[Registered] = []
        seen: set[str] = set()

        def add_references_of(schema: Registered) -> None:
            for reference in schema.references:
                if reference.name not in seen:
                    seen.add(reference.name)
                    add_references_of(reference)
                    ordered.append(reference)

        add_references_of(self)
        return ordered


class Registry:
    def __init__(self, settings: RegistrySettings) -> None:
        assert settings.schema_registry
        address = urllib.parse.urlsplit(settings.schema_registry.get_secret_value())
        host = address.netloc.rpartition("@")[2]
        self.url = address._replace(netloc=host).geturl().rstrip("/")  # without a login, so that messages may show it
        self._authorization = _authorization_of(settings, address)
        self._headers = {"Content-Type": "application/vnd.schemaregistry.v1+json"}
        self._headers |= pairs_in(settings.schema_registry_headers)
        self._tls = client_context(
            settings.schema_registry_ca, settings.schema_registry_certificate, settings.schema_registry_key
        )
        self._references: dict[tuple[str, int], Registered] = {}  # by their subject and version

    def schema(self, code: bytes, subject: str) -> Registered:
        """Fetch the schema whose number or GUID is `code`, in the context of `subject`, with its references."""
        if len(code) == _GUID_BYTES:
            return self._schema_by_guid(uuid.UUID(bytes=code), subject)
        return self._schema_by_number(int.from_bytes(code), subject)

    def _schema_by_guid(self, guid: uuid.UUID, subject: str) -> Registered:
        reply = self._reply(f"schemas/guids/{guid}", _NO_SUCH_SCHEMA, _UNKNOWN)
        context = self._context_of(reply, f"subjects/{_quoted(subject)}/versions/latest")
        return self._with_references(reply, context)

    def _schema_by_number(self, number: int, subject: str) -> Registered:
        """Fetch a schema from the context of `subject`, or else from the default context."""
        path = f"schemas/ids/{number}"
        query = f"subject={_quoted(subject)}"
        try:
            reply = self._reply(f"{path}?{query}", _NO_SUCH_SCHEMA + _NO_SUCH_SUBJECT, _UNKNOWN)
        except ValueError:  # its subject may be named after the record, and not after the topic
            return self._with_references(self._reply(path, _NO_SUCH_SCHEMA, _UNKNOWN), "")
        except RegistryError as error:
            # Redpanda forbids an id that it does not know. If it shows the subject, the login is not at fault.
            if error.status == _FORBIDDEN and (subject.endswith("-key") or self.has_subject(subject)):
                raise ValueError("the registry has no such schema that this login may read") from None
            raise
        context = self._context_of(reply, f"{path}/versions?{query}&deleted=true")
        return self._with_references(reply, context)

    def has_subject(self, subject: str) -> bool:
        """Whether the registry has this subject, even a deleted one, and this login may read it."""
        try:
            return bool(self._ask(f"subjects/{_quoted(subject)}/versions?deleted=true"))
        except RegistryError as error:
            if error.code in _NO_SUCH_SUBJECT or error.status == _FORBIDDEN:
                return False
            raise

    def register(self, subject: str, schema_type: str, text: str) -> bytes:
        """Register a schema under `subject`, unless it is there. Returns the bytes that begin a record in it."""
        try:
            reply = self._look_up_or_add(subject, {"schemaType": schema_type, "schema": text})
            number = msgspec.json.decode(reply, type=dict[str, Any])["id"]
            return b"\0" + number.to_bytes(4)
        except RegistryError as error:
            if error.status in _REFUSED_SCHEMA:
                raise DeepGBMError(f"{error}; the subject {subject!r} does not take the predictions' schema") from None
            if error.status == _FORBIDDEN:
                raise DeepGBMError(
                    f"{error}. It may not register {subject!r}: let a login that may write do that once"
                ) from None
            raise
        except (msgspec.DecodeError, KeyError, AttributeError):
            raise self._no_registry() from None

    def _look_up_or_add(self, subject: str, schema: dict[str, str]) -> bytes:
        """The reply that has the schema's id. It is looked up first, which a login that may only read can do too."""
        path = f"subjects/{_quoted(subject)}"
        try:
            return self._ask(path, schema)
        except RegistryError as error:
            if error.status not in (_FORBIDDEN, _NOT_FOUND):
                raise
        return self._ask(f"{path}/versions", schema)

    def _reply(self, path: str, absent_codes: tuple[int, ...], reason: str) -> _Reply:
        """Fetch the schema at `path`. Raises `ValueError` with `reason` if the error is one of `absent_codes`."""
        try:
            return msgspec.json.decode(self._ask(path), type=_Reply)
        except RegistryError as error:
            if error.code in absent_codes:
                raise ValueError(reason) from None
            raise
        except msgspec.DecodeError:
            raise self._no_registry() from None

    def _context_of(self, reply: _Reply, versions_path: str) -> str:
        """The context in which to look for a fetched schema's references, by its subject.

        Not every registry names the subject with the schema, but the versions at `versions_path` do.
        """
        if reply.subject or not reply.references:
            return _context_in(reply.subject or "")
        try:
            found = msgspec.json.decode(self._ask(versions_path), type=list[_Version] | _Version)
        except RegistryError as error:
            if error.status in _NOT_TOLD:
                return ""
            raise
        except msgspec.DecodeError:
            raise self._no_registry() from None
        versions = found if isinstance(found, list) else [found]
        return _context_in(versions[0].subject) if versions else ""

    def _with_references(self, reply: _Reply, context: str, depth: int = 0) -> Registered:
        """A fetched schema with all that it refers to. A reference that names no context is in its `context`."""
        if depth > _MAX_REFERENCE_DEPTH:
            raise ValueError("its references do not end")
        references = []
        for reference in reply.references or ():
            if reference.name.startswith(_BUILT_IN):
                continue
            subject = reference.subject if reference.subject.startswith(":.") else context + reference.subject
            referred = self._referred_schema(subject, reference.version, depth + 1)
            references.append(replace(referred, name=reference.name))
        return Registered(reply.schema_type or "AVRO", reply.schema, tuple(references))

    def _referred_schema(self, subject: str, version: int, depth: int) -> Registered:
        """One version of a subject, with all that it refers to in turn. It is fetched only once."""
        if (subject, version) not in self._references:
            path = f"subjects/{_quoted(subject)}/versions/{version}?deleted=true"
            reply = self._reply(path, _NO_SUCH_SUBJECT, f"the registry lacks its reference {subject!r}")
            context = _context_in(reply.subject or subject)
            self._references[subject, version] = self._with_references(reply, context, depth)
        return self._references[subject, version]

    def _ask(self, path: str, body: dict[str, str] | None = None) -> bytes:
        """GET `path`, or POST `body` to it, and return the reply's bytes. Any failure is a `RegistryError`."""
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"{self.url}/{path}", data, self._headers)
        try:
            if authorization := self._authorization():
                request.add_unredirected_header("Authorization", authorization)
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS, context=self._tls) as reply:
                return reply.read(_MOST_REPLY_BYTES)
        except TokenError as error:
            raise RegistryError(str(error)) from None
        except urllib.error.HTTPError as reply:
            advice = "; check its login" if reply.code in (_UNAUTHORIZED, _FORBIDDEN) else ""
            error = RegistryError(f"the schema registry at {self.url} answers {reply.code}{advice}")
            error.status = reply.code
            error.code = _error_code(reply)
            raise error from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise RegistryError(f"cannot reach the schema registry at {self.url}: {cause}") from None

    def _no_registry(self) -> RegistryError:
        return RegistryError(f"{self.url} does not answer as a schema registry does")


def _authorization_of(settings: RegistrySettings, address: urllib.parse.SplitResult) -> Callable[[], str]:
    """What gives the Authorization header for each request: a fixed token, OAuth's, a basic login, or nothing.

    A user and a password in the settings come before those in the registry's `address`.
    """
    if token := settings.schema_registry_token:
        return lambda: f"Bearer {token.get_secret_value().strip()}"
    user = settings.schema_registry_username or urllib.parse.unquote(address.username or "")
    secret = settings.schema_registry_password
    password = secret.get_secret_value() if secret else urllib.parse.unquote(address.password or "")
    if url := settings.schema_registry_token_url:
        scope = settings.schema_registry_scope
        tokens = Tokens(lambda: granted("--schema-registry-token-url", url, user, password, scope))
        return lambda: f"Bearer {tokens.current()}"
    if user:
        return lambda: "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
    return lambda: ""


def _context_in(subject: str) -> str:
    """The context that a subject's name begins with, such as `:.staging:`. The default context is empty."""
    found = _CONTEXT.match(subject)
    return found[0] if found else ""


def _quoted(subject: str) -> str:
    return urllib.parse.quote(subject, safe="")


def _error_code(reply: urllib.error.HTTPError) -> int:
    """The registry's error code in a reply, or 0. A proxy's 404 has none, and says nothing about a schema."""
    try:
        return int(json.loads(reply.read(_MOST_REPLY_BYTES))["error_code"])
    except (ValueError, LookupError, TypeError, OSError, http.client.HTTPException):
        return 0
