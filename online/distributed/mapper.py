"""One of several learners: it predicts its partitions, and gathers a contribution for the reducer.

Some thousand labelled events of each round go as rows, for all the parts to learn. It learns the others itself, and
sends the evidence. Where that cannot be, as with late labels, they all go as rows.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...learner.correction import CorrectionStage
from ...learner.entities import SavedEntities
from ...learner.labels.stamps import NO_ID, Stamps
from ...learner.monitoring.unknown_keys import UnknownKeySample
from ...learner.policy.decisions import Decisions
from ...learner.settings import JoinSettings, LearnerSettings, PolicySettings
from ...learner.sources import Sources
from ...learner.stage import Arrival, Context
from ...model.arrays import Aligned, Array, State, nest
from ...model.local_model import LocalModel, can_learn_locally
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...store.version import Progress
from ..follower import Served
from ..late_labels import late_labels, stamps_of
from ..records.answers import Answers
from ..records.events import Events
from ..records.record import Record, sources_of
from ..session import Session
from .contribution import Contribution

ROUND_EVENTS = 16_384  # at most, from one contribution to the next
_ROWS_PER_ROUND = 1024


@dataclass(frozen=True, eq=False)
class _LateRecords(Aligned):
    """Labels, or reports of where candidates were shown."""

    ids: Array
    times: Array
    values: Array


class MapperSession(Session):
    """Call `begin` first."""

    _local: LocalModel | None = None

    def begin(self, run: str, served: Served, paused: bool) -> None:
        """Forget all events, since those that the reducer has not merged are about to be read again."""
        settings = LearnerSettings(), JoinSettings(), PolicySettings()
        self._context = context = Context(served.header, served.model, Progress(), *settings, None, None)
        self._correction, self._unknown_sample = CorrectionStage.start(context, {}), UnknownKeySample(context, {})
        self._run, self._unmerged, self._stride = run, dict[int, State](), 1
        self._entities = SavedEntities(served.entities)
        self.use_quantiles(self.quantiles)
        self.begin_round(served, paused)

    def begin_round(self, served: Served, paused: bool) -> None:
        """It learns and corrects only from a live model, so the reducer's guard has a say in both."""
        self._shared, merged = served.live if served.live and not paused else (None, {})
        self._unmerged = {n: own for n, own in self._unmerged.items() if n > merged.get(self._run, 0)}
        self._context.progress.paused, self._context.model = not self._shared, served.model
        self._may_learn = bool(self._shared and not self._inputs.label_topic and can_learn_locally(self._shared))
        self._local = None
        self._rows: dict[str, list[Any]] = defaultdict(list)
        self.events = self._batches = self._sent = self._checksum = self._unknown_keys = 0
        self._outcomes, self._label_outcomes, self._reasons = Counter[str](), Counter[str](), list[str]()
        self._counted_before = Counter(self.outcomes)
        if self._may_learn and (self._unmerged or self._stride > 1):
            self._learn_locally()

    def _learn_locally(self) -> LocalModel:
        assert self._shared
        self._local = self._local or LocalModel(self._shared, [*self._unmerged.values()])
        self._context.model = self._local.model
        return self._local

    @property
    def model(self) -> Model:
        return self._local.model if self._local else self._served

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        self._decoder.want_unknown_values(self._unknown_sample.has_room)
        events, labels = (
            self._decoder.decode_both(records) if self._inputs.label_topic else (self._decoder.decode(records), None)
        )
        sources, self._context.model = sources_of(self._counted(events).records), self.model
        if events.unknown_fields or self._context.progress.unknown_columns:
            self._unknown_sample.add(events.rows, sources, events.unknown_by_place())
        stamps, unlearnable = stamps_of(events, self.schema, clock) if labels else None, np.isnan(events.rows.labels)
        unlearnable &= stamps is None or stamps.ids == NO_ID
        self._outcomes.update(
            bad_label=len(events.bad_labels), unlabelled=int(unlearnable.sum()) - len(events.bad_labels)
        )
        rejected = events.unusable + [(events.records[place], why) for place, why in events.bad_labels.items()]
        if labels:
            late = late_labels(labels, self.schema, clock)
            for name, (own, values) in {"labels": late.labels, "reports": late.reports}.items():
                self._keep(**{name: _LateRecords(own.ids, own.times, values)})
            self._label_outcomes.update(tombstone=labels.tombstones, unusable=len(late.rejected))
            rejected += late.rejected
        predictions, decisions = self._predict(events, sources, stamps)
        answers = self._answers(events, predictions, rejected, decisions)
        self._reasons += (why[:300] for _, why in answers.rejected)
        self.events, self._unknown_keys = self.events + len(records), self._unknown_keys + events.unknown_keys
        self.outcomes["predicted"] += len(events.records)
        return answers

    def _predict(self, events: Events, sources: Sources, stamps: Stamps | None) -> tuple[Array, Decisions | None]:
        rows, size = self.observe(events.rows, Arrival.EVENT), self.model.settings.online_batch_size
        predictions, decisions = np.empty((len(rows), self.model.task.outputs)), []
        for span in (slice(start, start + size) for start in range(0, len(rows), size)):
            answer = self.answer(rows[span], Arrival.EVENT if stamps is not None else Arrival.LABELLED_EVENT)
            predictions[span], decisions = answer.predictions, decisions + [answer.decisions] * bool(answer.decisions)
            self._hand_on(answer.logged, sources[span], None if stamps is None else stamps[span])
        return predictions, Decisions.join(decisions) if decisions else None

    def _hand_on(self, logged: LoggedPredictions, sources: Sources, stamps: Stamps | None) -> None:
        """As rows, or by learning them. A mini-batch goes one way as a whole."""
        labelled, self._batches = ~np.isnan(logged.labels), self._batches + 1
        sampled = self._batches % self._stride == self._stride // 2 and self._sent < 2 * _ROWS_PER_ROUND
        if self._unknown_sample.awaits_labels and labelled.any():
            self._unknown_sample.note_batch(logged[labelled], sources[labelled])
        if sampled or not self._may_learn:
            self._keep(events=logged.replace(signals=None), sources=sources)
            self._keep(**{} if stamps is None else {"stamps": stamps})
            self._sent += len(logged)
        elif labelled.any():
            logged, sources = (logged, sources) if labelled.all() else (logged[labelled], sources[labelled])
            self._learn_locally().learn(logged)
            self._checksum = (self._checksum + sources.checksum()) % 2**64

    def _keep(self, **pieces: Aligned) -> None:
        for name, own in pieces.items():
            self._rows[name] += [own] * bool(len(own))

    def end_round(self, number: int, **about: Any) -> tuple[Contribution, State]:
        """`about` are the fields that only the agent knows. `begin_round` must follow."""
        if evidence := self._local.evidence() if self._local else {}:
            self._unmerged[number] = evidence
        arrays = nest(**{name: type(own[0]).join(own).state() for name, own in self._rows.items() if own})
        task, unknown = self.model.task, self._decoder.unknown_keys
        outcomes = Counter(self.outcomes) - self._counted_before + self._outcomes
        del outcomes["predicted"]
        contribution = Contribution(
            run=self._run,
            number=number,
            snapshot=self._context.header.snapshot,
            label_unit=(task.label_mean, task.label_scale),
            checksum=self._checksum,
            outcomes=outcomes,
            label_outcomes=self._label_outcomes,
            dead_letters=[why.encode(errors="backslashreplace") for why in self._reasons],
            unknown_keys=self._unknown_keys,
            named_keys=[key.encode(errors="backslashreplace") for key in unknown.seen],
            unknown_columns=self._context.progress.unknown_columns,
            **about,
        )
        unknown.seen.clear()
        self._stride = -(-self.events // _ROWS_PER_ROUND) or 1
        return contribution, arrays | nest(evidence=evidence)
