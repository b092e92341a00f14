"""Reports a file that cannot be parsed as damaged. A right checksum proves only that it is as it was written."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import MsgspecError
from safetensors import SafetensorError

from ..model.errors import DamagedVersionError


@contextmanager
def parsing() -> Iterator[None]:
    """Turn the errors of parsing within the block into a `DamagedVersionError`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, RecursionError, MsgspecError, SafetensorError) as error:
        raise DamagedVersionError(f"its contents make no sense ({type(error).__name__}: {error})") from None
