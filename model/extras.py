"""Libraries that only some users install."""

import importlib
from typing import Any

from .errors import DeepGBMError


def extra(module: str, name: str) -> Any:
    """Import `module`, or fail with the command that installs the package's extra of that `name`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DeepGBMError(f"this needs the `{name}` extra: pip install 'deepgbm-stream[{name}]'") from None
