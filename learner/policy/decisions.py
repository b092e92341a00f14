"""What goes with a prediction if the user asks for it: a decision, the reasons, and quantiles."""

from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from ...model.arrays import Aligned, Array, State, nest, section
from ...model.column_map import ColumnMap
from ...model.data.schema import Schema
from ...model.errors import DeepGBMError
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...store.version import Version
from ..settings import PolicySettings
from ..sources import Sources
from ..stage import Answer, Arrival, Context, Stage
from .alert_rate import AlertRate
from .fading_counts import FadingCounts
from .quantiles import check_quantiles
from .reasons import Explainer

OUTCOMES = "true_negative", "false_negative", "false_positive", "true_positive"
_ROLLING = 500  # flagged events for the precision, and positives for the recall
_NO_TRIES = 1e-6  # events: what rounding may leave once corrections have withdrawn them all


class Reason(msgspec.Struct, gc=False):
    column: str
    contribution: float


@dataclass(frozen=True, eq=False)
class Decisions(Aligned):
    thresholds: Array  # NaN where no decision is asked for
    flagged: Array
    reasons: Array  # of objects: a list of `Reason`, or None
    quantiles: Array  # structured, with a field for each level


def check_policy(settings: PolicySettings, schema: Schema) -> None:
    if settings.decides and schema.task == "multiclass":
        raise DeepGBMError("--threshold and --alert-rate need a binary task or a regression")
    if schema.task == "binary" and not 0 <= (settings.threshold or 0) <= 1:
        raise DeepGBMError(f"--threshold is a probability, from 0 to 1, and not {settings.threshold:g}")
    check_quantiles(settings.quantiles, schema)
    if settings.explain:
        Explainer(schema)  # which refuses too many columns


class DecisionPolicy(Stage):
    """Scorers and servers have one too, so it needs no learner."""

    name, immutable_state = "policy", True

    def __init__(self, settings: PolicySettings, schema: Schema, state: State) -> None:
        self.settings = settings
        self._rate = AlertRate(settings.alert_rate, section(state, "rate")) if settings.alert_rate else None
        self._outcomes = state.get("outcomes", np.zeros(len(OUTCOMES), np.int64))
        precision, recall = state.get("rolling", np.zeros((2, 2)))  # each has its hits and its tries
        self._alerts = FadingCounts(_ROLLING, precision, state.get("alert_keys"))
        self._positives = FadingCounts(_ROLLING, recall, state.get("positive_keys"))
        self.decisions = {"false": 0, "true": 0}
        self.threshold = settings.threshold  # the latest
        check_policy(settings, schema)
        self._schema, self._explainer = schema, Explainer(schema) if settings.explain else None

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        schema = context.model.schema  # a request with candidates may ask for reasons
        return cls(context.policy, schema, state) if context.policy.given or schema.candidates else None

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        return section(current.arrays, cls.name)

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        return state

    def state(self) -> State:
        """Arrays that are never changed in place."""
        counts = {
            "outcomes": self._outcomes,
            "rolling": np.array([self._alerts.sums, self._positives.sums]),
            "alert_keys": self._alerts.keys,
            "positive_keys": self._positives.keys,
        }
        return counts | nest(rate=self._rate.state() if self._rate else {})

    def warm_up(self) -> None:
        if self._rate:
            AlertRate(0.5, {}).thresholds(np.zeros(1))

    def answer(self, answer: Answer) -> None:
        """Reasons are worked out now, since they must come from the weights that made the prediction."""
        most = self.settings.explain if answer.reasons is None else answer.reasons
        if answer.arrival is Arrival.CANDIDATE or not (most or self.settings.decides or self.settings.quantiles):
            return
        answer.decisions = decisions = self.decide(answer.predictions, answer.quantiles)
        if self.settings.decides:
            answer.logged.flagged = decisions.flagged.astype(np.float32)
        if most:
            # On a topic with decisions, only the flagged events pay for reasons.
            wanted = decisions.flagged | (not self.settings.decides or answer.reasons is not None)
            if answer.stand_in:
                self._explain(answer, decisions, wanted & answer.stand_in[1], answer.stand_in[0], most)
                wanted &= ~answer.stand_in[1]
            self._explain(answer, decisions, wanted, answer.model, most)

    def decide(self, predictions: Array, quantiles: Array | None = None) -> Decisions:
        """Without reasons. With --alert-rate, each prediction moves the threshold for the next."""
        count, scores = len(predictions), predictions[:, 0].copy()
        thresholds = self._rate.thresholds(scores) if self._rate else np.full(count, self.threshold, np.float64)
        flagged = scores >= thresholds
        if count and self.settings.decides:
            self.threshold, alerts = float(thresholds[-1]), int(np.count_nonzero(flagged))
            self.decisions["true"] += alerts
            self.decisions["false"] += count - alerts
        return Decisions(
            thresholds, flagged, np.empty(count, object), np.empty(count, []) if quantiles is None else quantiles
        )

    def _explain(self, answer: Answer, decisions: Decisions, among: Array, model: Model, most: int) -> None:
        """Fill in the reasons of the rows that `among` marks, which `model` has predicted."""
        if not len(places := np.flatnonzero(among)):
            return
        explainer = self._explainer = self._explainer or Explainer(self._schema)
        amounts = explainer.contributions(model, answer.logged[places], answer.predictions[places])
        ranks = np.argsort(-np.abs(amounts), axis=1, kind="stable")[:, :most]
        for place, own, ranked in zip(places.tolist(), amounts.tolist(), ranks.tolist(), strict=True):
            decisions.reasons[place] = [Reason(explainer.columns[column], own[column]) for column in ranked]

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        flagged = batch.flagged  # NaN for an event that had no decision
        if flagged is None or self._schema.task != "binary":
            return
        keys = sources.event_keys
        self._outcomes = self._outcomes + _outcome_counts(flagged, batch.labels)
        alerts = flagged == 1
        self._alerts.add(_tries(batch.labels[alerts]), keys[alerts])
        positives = (batch.labels == 1) & ~np.isnan(flagged)
        self._positives.add(_tries(flagged[positives]), keys[positives])

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        flagged = events.flagged
        if flagged is None or self._schema.task != "binary":
            return
        keys = sources.event_keys
        self._outcomes = self._outcomes + _outcome_counts(flagged, events.labels) - _outcome_counts(flagged, earlier)
        alerts = flagged == 1
        self._alerts.change(_tries(events.labels[alerts]) - _tries(earlier[alerts]), keys[alerts])
        found = (events.labels == 1) & ~np.isnan(flagged)
        self._positives.add(_tries(flagged[found]), keys[found])
        withdrawn = (earlier == 1) & ~np.isnan(flagged)
        self._positives.change(-_tries(flagged[withdrawn]), keys[withdrawn])

    @property
    def outcomes(self) -> dict[str, int]:
        """Of the decisions whose labels have come, by the latest label. So a correction lowers one of them."""
        counts = self._outcomes.clip(0)  # a correction may overtake a first label that is held back
        return dict(zip(OUTCOMES, counts.tolist(), strict=True))

    @property
    def rolling(self) -> dict[str, float]:
        """One that is undefined is left out."""
        sums = {"precision": self._alerts.sums, "recall": self._positives.sums}
        return {name: float(np.clip(hits / tries, 0, 1)) for name, (hits, tries) in sums.items() if tries > _NO_TRIES}


def _outcome_counts(flagged: Array, labels: Array) -> Array:
    """In the order of `OUTCOMES`."""
    outcomes = (2 * flagged + labels)[~np.isnan(flagged)]
    return np.bincount(outcomes.astype(int), minlength=len(OUTCOMES))


def _tries(hits: Array) -> Array:
    """[n, 2]: for each event, whether it is a hit, and the one try that it is."""
    return np.column_stack([hits, np.ones(len(hits))])
