"""Libraries that only some users install."""

import importlib
from typing import Any

from .errors import DeepGBMError


def extra(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DeepGBMError(f"this needs the `{name}` extra: pip install 'deepgbm-stream[{name}]'") from None
