"""Predicting and learning, without Kafka. Only the names below are public."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from .evaluation.api import BacktestResult, backtest
    from .online_model import OnlineModel
    from .predictor import Predictor

__all__ = ["BacktestResult", "OnlineModel", "Predictor", "backtest"]
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "evaluation.api": ["BacktestResult", "backtest"],
        "online_model": ["OnlineModel"],
        "predictor": ["Predictor"],
    },
)
