"""Settings of a backtest, and of `deepgbm evaluate`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from ...learner.settings import JoinSettings, QuantileSettings
from ...model.settings import Settings

# A table has each row's final label and its one time, so a replay has no use for the rest of the join's settings.
_REPLAYED = {"label_wait", "default_label", "join_check", "lateness", "max_waiting"}
NOT_IN_A_BACKTEST = JoinSettings.model_fields.keys() - _REPLAYED


class BacktestSettings(QuantileSettings):
    """Backtest"""

    warmup: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The first share of the rows, which is the offline data."""
    block: PositiveInt = 256
    """Rows that are predicted together before their labels are learned. 1 is how `run` meets a labelled topic."""
    peers: Literal["lightgbm", "none"] = "lightgbm"
    """What to compare with, beside a constant: LightGBM retrained 20 times, or nothing more."""


class EvaluateSettings(Settings):
    """Evaluating"""

    gain: str | None = None
    """What to count: SQL in which `prediction` stands for the label. By default --value."""
    propensity: str = "propensity"
    """The log's column with the chance that each row had of being shown in its position."""
