"""Settings of a backtest."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from ...learner.settings import QuantileSettings


class BacktestSettings(QuantileSettings):
    """Backtest"""

    warmup: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The first share of the rows, which is the offline data."""
    block: PositiveInt = 256
    """Rows that are predicted together before their labels are learned. 1 is how `run` meets a labelled topic."""
    peers: Literal["lightgbm", "none"] = "lightgbm"
    """What to compare with: LightGBM retrained 20 times, or nothing."""
