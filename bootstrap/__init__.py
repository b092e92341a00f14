"""From a table to a model's first version. Only the names below are public."""

from typing import TYPE_CHECKING

from ..model.lazy import lazy_exports

if TYPE_CHECKING:
    from .api import bootstrap
    from .report import Report

__all__ = ["Report", "bootstrap"]
__getattr__ = lazy_exports(__name__, bootstrap="api", Report="report")
