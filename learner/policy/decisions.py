"""The stage that gives each prediction what the user has asked for beside it: a decision, reasons and quantiles.

A decision flags an event whose prediction is at or above a threshold, which is fixed or follows an alert rate. Once the
labels come, a learner also counts how its decisions turned out.

A reason is a column, with how much it moved the score. `sources` are the events' partitions and offsets, by which a
corrected label finds its event's count.
"""

from typing import Self

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.data.schema import Schema
from ...model.errors import DeepGBMError
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...store.version import Version
from ..answer import Answer, Arrival, Decisions, Reason
from ..settings import PolicySettings
from ..sources import Sources
from ..stage import Context, Stage
from .alert_rate import AlertRate
from .fading_counts import FadingCounts
from .quantiles import check_quantiles
from .reasons import Explainer

OUTCOMES = "true_negative", "false_negative", "false_positive", "true_positive"  # by 2 * flagged + label
# Flagged events for the precision, and positives for the recall. More make the figures steadier, and slower to move.
_ROLLING_EVENTS = 500
_NO_TRIES = 1e-6  # events: what rounding may leave once corrections have withdrawn them all


def check_policy(settings: PolicySettings, schema: Schema) -> None:
    """Refuse decisions, quantiles or reasons that a model with this schema cannot give."""
    if settings.decides and schema.task == "multiclass":
        raise DeepGBMError("--threshold and --alert-rate need a binary task or a regression")
    if schema.task == "binary" and not 0 <= (settings.threshold or 0) <= 1:
        raise DeepGBMError(f"--threshold is a probability, from 0 to 1, and not {settings.threshold:g}")
    check_quantiles(settings.quantiles, schema)
    if settings.explain:
        Explainer(schema)  # which refuses too many columns


def _first_counts() -> State:
    """The state of a policy that has seen no label."""
    return {
        "outcomes": np.zeros(len(OUTCOMES), np.int64),
        "rolling": np.zeros((2, 2)),
        "alert_keys": np.zeros(0),
        "positive_keys": np.zeros(0),
    }


class DecisionPolicy(Stage):
    name = "policy"
    outlasts_columns = True
    immutable_state = True

    def __init__(self, context: Context, state: State) -> None:
        self.settings = settings = context.policy
        self._schema = context.model.schema
        check_policy(settings, self._schema)
        self._explainer = Explainer(self._schema) if settings.explain else None
        self._rate = AlertRate(settings.alert_rate, section(state, "rate")) if settings.alert_rate else None
        self.threshold = settings.threshold  # of the latest decision
        self.decisions = {"false": 0, "true": 0}  # how many this process has made
        counts = state or _first_counts()
        self._outcomes = counts["outcomes"]
        precision, recall = counts["rolling"]  # each has its hits and its tries
        self._precision = FadingCounts(_ROLLING_EVENTS, precision, counts["alert_keys"])
        self._recall = FadingCounts(_ROLLING_EVENTS, recall, counts["positive_keys"])

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, if the settings ask for it or a request might: one to a server, or one with candidates."""
        takes_requests = not context.role.learns or bool(context.model.schema.candidates)
        return cls(context, state) if context.policy.given or takes_requests else None

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """The threshold and the counts of decisions stay as they are when an operator brings in another model."""
        return section(current.arrays, cls.name)

    def state(self) -> State:
        """The counts of outcomes and the moving threshold, in arrays that are never changed in place."""
        counts = {
            "outcomes": self._outcomes,
            "rolling": np.array([self._precision.sums, self._recall.sums]),
            "alert_keys": self._precision.keys,
            "positive_keys": self._recall.keys,
        }
        return counts | nest(rate=self._rate.state() if self._rate else {})

    def warm_up(self) -> None:
        """Compile the moving threshold's loop, on a threshold that is then thrown away."""
        if self._rate:
            AlertRate(0.5, {}).thresholds(np.zeros(1))

    def answer(self, answer: Answer) -> None:
        """Add the decisions and the reasons to `answer`, if any are asked for. Candidates get none."""
        reason_count = self.settings.explain if answer.reasons is None else answer.reasons
        is_asked_for = reason_count or self.settings.decides or self.settings.quantiles
        if answer.arrival is Arrival.CANDIDATE or not is_asked_for:
            return
        answer.decisions = decisions = self.decide(answer.predictions, answer.quantiles)
        if self.settings.decides:
            answer.logged.flagged = decisions.flagged.astype(np.float32)
        if reason_count:
            self._add_reasons(answer, decisions, reason_count)

    def decide(self, predictions: Array, quantiles: Array | None = None) -> Decisions:
        """Flag and count `predictions` [n, outputs], without reasons. With --alert-rate, each moves the threshold."""
        count = len(predictions)
        scores = predictions[:, 0].copy()
        thresholds = self._rate.thresholds(scores) if self._rate else np.full(count, self.threshold, np.float64)
        flagged = scores >= thresholds
        if count and self.settings.decides:
            self.threshold = float(thresholds[-1])
            alerts = int(np.count_nonzero(flagged))
            self.decisions["true"] += alerts
            self.decisions["false"] += count - alerts
        if quantiles is None:
            quantiles = np.empty(count, dtype=[])
        return Decisions(thresholds, flagged, np.empty(count, object), quantiles)

    def _add_reasons(self, answer: Answer, decisions: Decisions, count: int) -> None:
        """Fill in `count` reasons for the rows that should have them, each from the model that predicted it."""
        # On a topic with decisions, only the flagged events pay for reasons.
        only_flagged = self.settings.decides and answer.reasons is None
        wanted = decisions.flagged if only_flagged else np.ones(len(decisions), bool)
        if answer.stand_in:
            other_model, by_other_model = answer.stand_in
            self._explain(answer, decisions, wanted & by_other_model, other_model, count)
            wanted = wanted & ~by_other_model
        self._explain(answer, decisions, wanted, answer.model, count)

    def _explain(self, answer: Answer, decisions: Decisions, wanted: Array, model: Model, count: int) -> None:
        """Give each row that `wanted` [n] marks the `count` columns that moved its score under `model` most."""
        places = np.flatnonzero(wanted)
        if not len(places):
            return
        if self._explainer is None:
            self._explainer = Explainer(self._schema)
        names = self._explainer.columns
        contributions = self._explainer.contributions(model, answer.logged[places], answer.predictions[places])
        largest = np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, :count]
        for place, amounts, columns in zip(places.tolist(), contributions.tolist(), largest.tolist(), strict=True):
            decisions.reasons[place] = [Reason(names[column], amounts[column]) for column in columns]

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Count how a binary task's decisions turned out: in all, and for the rolling precision and recall."""
        flagged = batch.flagged  # NaN for an event that had no decision
        if flagged is None or self._schema.task != "binary":
            return
        keys = sources.event_keys
        self._outcomes = self._outcomes + _outcome_counts(flagged, batch.labels)
        alerts = flagged == 1
        self._precision.add(_hits_and_tries(batch.labels[alerts]), keys[alerts])
        positives = (batch.labels == 1) & ~np.isnan(flagged)
        self._recall.add(_hits_and_tries(flagged[positives]), keys[positives])

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        """Count decisions by their events' corrected labels, in place of the `earlier` ones."""
        flagged = events.flagged
        if flagged is None or self._schema.task != "binary":
            return
        keys = sources.event_keys
        self._outcomes = self._outcomes + _outcome_counts(flagged, events.labels) - _outcome_counts(flagged, earlier)
        alerts = flagged == 1
        self._precision.change(_hits_and_tries(events.labels[alerts]) - _hits_and_tries(earlier[alerts]), keys[alerts])
        now_positive = (events.labels == 1) & ~np.isnan(flagged)
        self._recall.add(_hits_and_tries(flagged[now_positive]), keys[now_positive])
        was_positive = (earlier == 1) & ~np.isnan(flagged)
        self._recall.change(-_hits_and_tries(flagged[was_positive]), keys[was_positive])

    @property
    def outcomes(self) -> dict[str, int]:
        """How many decisions were true or false positives or negatives, by their events' latest labels."""
        counts = self._outcomes.clip(0)  # a correction may overtake a first label that is held back
        return dict(zip(OUTCOMES, counts.tolist(), strict=True))

    @property
    def rolling(self) -> dict[str, float]:
        """The precision and the recall of the latest decisions. One that is undefined is left out."""
        figures = {}
        for name, counts in {"precision": self._precision, "recall": self._recall}.items():
            hits, tries = counts.sums
            if tries > _NO_TRIES:
                figures[name] = float(np.clip(hits / tries, 0, 1))
        return figures


def _outcome_counts(flagged: Array, labels: Array) -> Array:
    """How many of these events have each of `OUTCOMES`. Those whose `flagged` is NaN had no decision."""
    outcomes = (2 * flagged + labels)[~np.isnan(flagged)]
    return np.bincount(outcomes.astype(int), minlength=len(OUTCOMES))


def _hits_and_tries(hits: Array) -> Array:
    """[n, 2]: for each event, whether it is a hit, and the one try that it is."""
    return np.column_stack([hits, np.ones(len(hits))])
