"""What goes with a prediction if the user asks for it: a decision, and the reasons."""

from dataclasses import dataclass

import msgspec
import numpy as np

from ..model.arrays import Aligned, Array, State, nest, section
from ..model.data.schema import Rows, Schema
from ..model.decoding import RowDecoder
from ..model.errors import DeepGBMError
from ..model.explanation import Explainer
from ..model.model import Model
from .alert_rate import AlertRate
from .settings import AdviceSettings

OUTCOMES = "true_negative", "false_negative", "false_positive", "true_positive"
_ROLLING = 500  # flagged events for the precision, and positives for the recall


class Reason(msgspec.Struct, gc=False):
    column: str
    contribution: float


@dataclass(frozen=True, eq=False)
class Advice(Aligned):
    thresholds: Array  # NaN where no decision is asked for
    flagged: Array
    reasons: Array  # of objects: a list of `Reason`, or None


def check_advice(settings: AdviceSettings, schema: Schema) -> None:
    if settings.decides and schema.task == "multiclass":
        raise DeepGBMError("--threshold and --alert-rate need a binary task or a regression")
    if schema.task == "binary" and not 0 <= (settings.threshold or 0) <= 1:
        raise DeepGBMError(f"--threshold is a probability, from 0 to 1, and not {settings.threshold:g}")
    if settings.explain:
        Explainer(schema)  # which refuses too many columns


class Adviser:
    def __init__(self, settings: AdviceSettings, schema: Schema, state: State) -> None:
        self.settings = settings
        self._rate = AlertRate(settings.alert_rate, section(state, "rate")) if settings.alert_rate else None
        self._outcomes = state.get("outcomes", np.zeros(len(OUTCOMES), np.int64))
        self._rolling = state.get("rolling", np.zeros((2, 2)))  # (precision, recall) by (hits, tries)
        self.decisions = {"false": 0, "true": 0}
        self.threshold = settings.threshold  # the latest
        self.use(schema)

    def use(self, schema: Schema) -> None:
        check_advice(self.settings, schema)
        self._schema, self._explainer = schema, Explainer(schema) if self.settings.explain else None

    def state(self) -> State:
        """Arrays that are never changed in place."""
        counts = {"outcomes": self._outcomes, "rolling": self._rolling}
        return counts | nest(rate=self._rate.state() if self._rate else {})

    def warm_up(self, model: Model) -> None:
        if self._rate:
            AlertRate(0.5, {}).thresholds(np.zeros(1))
        if self._explainer:
            self._explainer.contributions(model, rows := RowDecoder(self._schema).blank(1), model.predictions(rows))

    def decide(self, predictions: Array) -> Advice:
        """Without reasons. With --alert-rate, each prediction moves the threshold for the next."""
        count, scores = len(predictions), predictions[:, 0].copy()
        thresholds = self._rate.thresholds(scores) if self._rate else np.full(count, self.threshold, np.float64)
        flagged = scores >= thresholds
        if count and self.settings.decides:
            self.threshold, alerts = float(thresholds[-1]), int(np.count_nonzero(flagged))
            self.decisions["true"] += alerts
            self.decisions["false"] += count - alerts
        return Advice(thresholds, flagged, np.empty(count, object))

    def wanting_reasons(self, advice: Advice) -> Array:
        """Where there is a decision, only the flagged events pay for them."""
        return (advice.flagged | (not self.settings.decides)) & bool(self.settings.explain)

    def explain(
        self, advice: Advice, among: Array, model: Model, rows: Rows, predictions: Array, most: int = 0
    ) -> None:
        """Fill in the reasons of the rows that `among` marks, which `model` has predicted."""
        if not len(places := np.flatnonzero(among)):
            return
        explainer = self._explainer = self._explainer or Explainer(self._schema)
        amounts = explainer.contributions(model, rows[places], predictions[places])
        ranks = np.argsort(-np.abs(amounts), axis=1, kind="stable")[:, : most or self.settings.explain]
        for place, own, ranked in zip(places.tolist(), amounts.tolist(), ranks.tolist(), strict=True):
            advice.reasons[place] = [Reason(explainer.columns[column], own[column]) for column in ranked]

    def note_labels(self, flagged: Array, labels: Array) -> None:
        """`flagged` is NaN for an event that had no decision."""
        if self._schema.task == "binary":
            counts = np.bincount((2 * flagged + labels)[~np.isnan(flagged)].astype(int), minlength=len(OUTCOMES))
            _, missed, false_alarms, hits = counts.tolist()
            new = np.array([[hits, hits + false_alarms], [hits, hits + missed]])
            self._outcomes, self._rolling = (
                self._outcomes + counts,
                self._rolling * np.exp(-new[:, 1:] / _ROLLING) + new,
            )

    @property
    def outcomes(self) -> dict[str, int]:
        """Of the decisions whose labels have come."""
        return dict(zip(OUTCOMES, self._outcomes.tolist(), strict=True))

    @property
    def rolling(self) -> dict[str, float]:
        """One that is undefined is left out."""
        both = zip(("precision", "recall"), self._rolling.tolist(), strict=True)
        return {name: hits / tries for name, (hits, tries) in both if tries}
