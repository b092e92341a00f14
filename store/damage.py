"""A right checksum proves only that a file is as it was written."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import MsgspecError
from safetensors import SafetensorError

from ..model.errors import DamagedVersionError


@contextmanager
def parsing() -> Iterator[None]:
    """Within it, contents that make no sense are damage."""
    try:
        yield
    except (ValueError, LookupError, TypeError, RecursionError, MsgspecError, SafetensorError) as error:
        raise DamagedVersionError(f"its contents make no sense ({type(error).__name__}: {error})") from None
