"""A client of a schema registry, by Confluent's HTTP API."""

import base64
import http.client
import json
import re
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ....model.errors import DeepGBMError, RegistryError
from ....model.tls import client_context
from ..oauth import TokenError, Tokens, granted
from ..settings import RegistrySettings, pairs_in

_SECONDS, _LARGEST_REPLY, _DEEPEST_REFERENCE = 10, 2**24, 32
_NO_SUCH_SCHEMA, _NO_SUCH_SUBJECT = (40403,), (40401, 40402)
_REFUSED_SCHEMA, _FORBIDDEN = (409, 422), 403
_NOT_TOLD = 403, 404, 405, 501  # statuses of a registry that does not list a schema's versions, or not to this login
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
    schema_type: str
    text: str
    references: tuple["Registered", ...] = ()
    name: str = ""  # by which another schema refers to it

    def dependencies(self) -> list["Registered"]:
        """Each once, and after those that it needs."""

        def visit(schema: Registered) -> Iterator[Registered]:
            for reference in schema.references:
                if reference.name not in seen:
                    seen.add(reference.name)
                    yield from (*visit(reference), reference)

        seen: set[str] = set()
        return list(visit(self))


class Registry:
    def __init__(self, settings: RegistrySettings) -> None:
        assert settings.schema_registry
        parts = urllib.parse.urlsplit(settings.schema_registry.get_secret_value())
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        user = settings.schema_registry_username or urllib.parse.unquote(parts.username or "")
        secret = settings.schema_registry_password
        password = secret.get_secret_value() if secret else urllib.parse.unquote(parts.password or "")
        self._login = lambda: user and "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
        if token := settings.schema_registry_token:
            self._login = lambda: f"Bearer {token.get_secret_value().strip()}"
        elif url := settings.schema_registry_token_url:
            scope = settings.schema_registry_scope
            tokens = Tokens(lambda: granted("--schema-registry-token-url", url, user, password, scope))
            self._login = lambda: f"Bearer {tokens.current()}"
        self._headers = {"Content-Type": "application/vnd.schemaregistry.v1+json"} | pairs_in(
            settings.schema_registry_headers
        )
        self._tls = client_context(
            settings.schema_registry_ca, settings.schema_registry_certificate, settings.schema_registry_key
        )
        self._references: dict[tuple[str, int], Registered] = {}

    def schema(self, code: bytes, subject: str) -> Registered:
        """By its number or GUID, in the context of `subject`. Raises `ValueError` if the registry says it has none."""
        if len(code) == 16:
            reply = self._reply(f"schemas/guids/{uuid.UUID(bytes=code)}", _NO_SUCH_SCHEMA, _UNKNOWN)
            return self._with_references(reply, self._context_of(reply, f"subjects/{_quoted(subject)}/versions/latest"))
        path, query = f"schemas/ids/{int.from_bytes(code)}", f"subject={_quoted(subject)}"
        try:
            reply = self._reply(f"{path}?{query}", _NO_SUCH_SCHEMA + _NO_SUCH_SUBJECT, _UNKNOWN)
        except ValueError:  # its subject may be named after the record, and not after the topic
            return self._with_references(self._reply(path, _NO_SUCH_SCHEMA, _UNKNOWN), "")
        except RegistryError as error:
            # Redpanda forbids an id that it does not know. If it shows the subject, the login is not at fault.
            if error.status == _FORBIDDEN and (subject.endswith("-key") or self.has_subject(subject)):
                raise ValueError("the registry has no such schema that this login may read") from None
            raise
        return self._with_references(reply, self._context_of(reply, f"{path}/versions?{query}&deleted=true"))

    def has_subject(self, subject: str) -> bool:
        """One that this login may read."""
        try:
            return bool(self._ask(f"subjects/{_quoted(subject)}/versions?deleted=true"))
        except RegistryError as error:
            if error.code in _NO_SUCH_SUBJECT or error.status == _FORBIDDEN:
                return False
            raise

    def register(self, subject: str, schema_type: str, text: str) -> bytes:
        """Returns how a record in that schema begins."""
        path, schema = f"subjects/{_quoted(subject)}", {"schemaType": schema_type, "schema": text}
        try:
            try:
                reply = self._ask(path, schema)  # a login that may only read can look it up
            except RegistryError as error:
                if error.status not in (_FORBIDDEN, 404):
                    raise
                reply = self._ask(f"{path}/versions", schema)
            return b"\0" + msgspec.json.decode(reply, type=dict[str, Any])["id"].to_bytes(4)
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

    def _reply(self, path: str, absent: tuple[int, ...], reason: str) -> _Reply:
        """Raises `ValueError` with `reason` if the registry answers with one of the `absent` codes."""
        try:
            return msgspec.json.decode(self._ask(path), type=_Reply)
        except RegistryError as error:
            raise ValueError(reason) if error.code in absent else error from None
        except msgspec.DecodeError:
            raise self._no_registry() from None

    def _context_of(self, reply: _Reply, versions_path: str) -> str:
        """Of a schema's references. Not every registry names the subject with the schema, but its versions do."""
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
        """A reference that names no context is in the `context` of the schema that has it."""
        if depth > _DEEPEST_REFERENCE:
            raise ValueError("its references do not end")
        references = []
        for reference in reply.references or ():
            if reference.name.startswith(_BUILT_IN):
                continue
            subject = reference.subject if reference.subject.startswith(":.") else context + reference.subject
            place = subject, reference.version
            if place not in self._references:
                path = f"subjects/{_quoted(subject)}/versions/{reference.version}?deleted=true"
                found = self._reply(path, _NO_SUCH_SUBJECT, f"the registry lacks its reference {subject!r}")
                self._references[place] = self._with_references(found, _context_in(found.subject or subject), depth + 1)
            references.append(replace(self._references[place], name=reference.name))
        return Registered(reply.schema_type or "AVRO", reply.schema, tuple(references))

    def _ask(self, path: str, body: dict[str, str] | None = None) -> bytes:
        request = urllib.request.Request(
            f"{self.url}/{path}", json.dumps(body).encode() if body else None, self._headers
        )
        try:
            if login := self._login():
                request.add_unredirected_header("Authorization", login)
            with urllib.request.urlopen(request, timeout=_SECONDS, context=self._tls) as reply:
                return reply.read(_LARGEST_REPLY)
        except TokenError as error:
            raise RegistryError(str(error)) from None
        except urllib.error.HTTPError as reply:
            login = "; check its login" * (reply.code in (401, 403))
            error = RegistryError(f"the schema registry at {self.url} answers {reply.code}{login}")
            error.status, error.code = reply.code, _error_code(reply)
            raise error from None
        except (OSError, http.client.HTTPException) as error:
            raise RegistryError(
                f"cannot reach the schema registry at {self.url}: {getattr(error, 'reason', error)}"
            ) from None

    def _no_registry(self) -> RegistryError:
        return RegistryError(f"{self.url} does not answer as a schema registry does")


def _context_in(subject: str) -> str:
    """Such as `:.staging:`. The default context is empty."""
    found = _CONTEXT.match(subject)
    return found[0] if found else ""


def _quoted(subject: str) -> str:
    return urllib.parse.quote(subject, safe="")


def _error_code(reply: urllib.error.HTTPError) -> int:
    """A proxy's 404 has none, and says nothing about a schema."""
    try:
        return int(json.loads(reply.read(_LARGEST_REPLY))["error_code"])
    except (ValueError, LookupError, TypeError, OSError, http.client.HTTPException):
        return 0
