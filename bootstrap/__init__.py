"""From a table to a model's first version. Only the names below are public."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from .api import bootstrap
    from .report import Report

__all__ = ["Report", "bootstrap"]
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submod_attrs={"api": ["bootstrap"], "report": ["Report"]})
