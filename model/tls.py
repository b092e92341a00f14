"""The TLS settings of every client, which are the same on every version of Python."""

import ssl
from pathlib import Path

from .errors import DeepGBMError


def client_context(
    authorities: Path | None = None, certificate: Path | None = None, key: Path | None = None
) -> ssl.SSLContext:
    """Verifies a server's certificate and host name, by the PEM file `authorities` or else by the system's."""
    try:
        context = ssl.create_default_context(cafile=authorities)
        if certificate:
            context.load_cert_chain(certificate, key, password=lambda: b"")  # never ask at the terminal
    except OSError as error:
        given = ", ".join(str(path) for path in (authorities, certificate, key) if path)
        raise DeepGBMError(f"cannot load the TLS files {given}: {error.strerror}") from None
    # Python 3.13 turns both flags on. The first demands extensions that many private authorities leave out.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # The second lets an intermediate authority be trusted without its root, as Java's clients do.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
