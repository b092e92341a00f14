"""Predicting and learning, without Kafka. Only the names below are public."""

from typing import TYPE_CHECKING

from ..model.lazy import lazy_exports

if TYPE_CHECKING:
    from .predictor import Predictor

__all__ = ["Predictor"]
__getattr__ = lazy_exports(__name__, Predictor="predictor")
