"""Predicting and learning, without Kafka. Only the names below are public."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from .predictor import Predictor

__all__ = ["Predictor"]
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submod_attrs={"predictor": ["Predictor"]})
