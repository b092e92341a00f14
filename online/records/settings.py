"""Settings for reading records: the schema registry, and the expressions that find events and labels."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, SecretStr, model_validator

from ...model.data.derivations import checked_declarations
from ...model.given import Given
from ...model.settings import ONE_ON_EACH_LINE, Settings

_REGISTRY_URL = re.compile(
    r"https?://(?P<login>[^/?#\s]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:(?P<port>\d{1,5}))?(/[^?#@\s]*)?"
)


def fits_a_header(token: SecretStr) -> bool:
    """Whether a bearer token can go in an HTTP header: printable ASCII without spaces inside it."""
    return bool(re.fullmatch(r"\s*[!-~]+\s*", token.get_secret_value()))


def _check_token_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[!-~]*)?", url):
        raise ValueError("give an https:// URL, without a login in it")
    return url


def _check_pairs(text: str) -> str:
    if not all(re.fullmatch(r"[A-Za-z-]+=[ -~]+", pair) for pair in text.split(",")):
        raise ValueError("give NAME=VALUE, or several separated by commas")
    return text


def pairs_in(text: str | None) -> dict[str, str]:
    """Parse NAME=VALUE,NAME=VALUE."""
    pairs = {}
    for pair in filter(None, (text or "").split(",")):
        name, _, value = pair.partition("=")
        pairs[name] = value
    return pairs


TokenUrl = Annotated[str, AfterValidator(_check_token_url)]
Pairs = Annotated[str, AfterValidator(_check_pairs)]


class RegistrySettings(Settings):
    """Schema registry"""

    schema_registry: SecretStr | None = None
    """Its URL. Records in Avro, Protobuf or JSON Schema are then read."""
    schema_registry_username: str | None = None
    """The user, or the API key."""
    schema_registry_password: SecretStr | None = None
    """Better given as DEEPGBM_SCHEMA_REGISTRY_PASSWORD: other users can see a command line."""
    schema_registry_token: SecretStr | None = None
    """A bearer token, in place of those two."""
    schema_registry_token_url: TokenUrl | None = None
    """An OAuth server's token endpoint, for tokens that expire. The user and password are then the client's there."""
    schema_registry_scope: str | None = None
    """The scope to ask that server for."""
    schema_registry_headers: Pairs | None = None
    """NAME=VALUE,... to send with each request, such as Confluent Cloud's target-sr-cluster."""
    schema_registry_ca: Path | None = None
    """PEM file of the authorities to trust, instead of the system's."""
    schema_registry_certificate: Path | None = None
    """PEM file of this client's certificate."""
    schema_registry_key: Path | None = None
    """PEM file of this client's key, if it is not in the certificate's file."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        """Refuse a malformed URL or token, and half a login. A login may also be in the URL."""
        if self.schema_registry:
            url = self.schema_registry.get_secret_value()
            parts = _REGISTRY_URL.fullmatch(url)
            if not (parts and url.isascii() and int(parts["port"] or 0) < 2**16):
                raise ValueError("--schema-registry is one URL that begins with http:// or https://")
            if self.schema_registry_password and not (self.schema_registry_username or parts["login"]):
                raise ValueError("--schema-registry-password needs --schema-registry-username")
            if self.schema_registry_token_url and not (self.schema_registry_password or parts["login"]):
                raise ValueError("--schema-registry-token-url needs --schema-registry-username and its password")
        if self.schema_registry_token and not fits_a_header(self.schema_registry_token):
            raise ValueError("--schema-registry-token has characters that no token has")
        return self

    def refuse_unused(self, given: Given) -> None:
        """Refuse the registry's flags that would have no effect beside the others."""
        if not self.schema_registry:
            given.refuse_flags(RegistrySettings.model_fields, "needs --schema-registry")
            return
        if self.schema_registry_token:
            other_logins = ["schema_registry_username", "schema_registry_password", "schema_registry_token_url"]
            given.refuse_flags(other_logins, "and --schema-registry-token are two ways to log in; give one")
        if not self.schema_registry_token_url:
            given.refuse_flags(["schema_registry_scope"], "needs --schema-registry-token-url")
        if not self.schema_registry_certificate:
            given.refuse_flags(["schema_registry_key"], "needs --schema-registry-certificate")
        if self.schema_registry.get_secret_value().startswith("http://"):
            tls_files = ["schema_registry_ca", "schema_registry_certificate"]
            given.refuse_flags(tls_files, "needs a --schema-registry that begins with https://")


class TransformSettings(Settings):
    """Shaping records"""

    root: str | None = None
    """The object inside a record that holds the columns, such as `data` or `after`."""
    where: str | None = None
    """An SQL condition: which records are events. The others are skipped and counted."""
    labels_where: str | None = None
    """An SQL condition: which records are late labels. Without --labels, they are on the events' topic."""
    derive: Annotated[tuple[str, ...], BeforeValidator(checked_declarations), ONE_ON_EACH_LINE] = ()
    """NAME=SQL: a computed column, which may be the label or the id. A model's saved ones need no flag. Repeatable."""

    OF_TOPICS: ClassVar = ("root", "where", "labels_where")  # a table is not shaped by these

    @property
    def given(self) -> bool:
        """Whether any of these settings asks for records to be shaped."""
        return bool(self.root or self.where or self.labels_where or self.derive)
