"""One of several learners: it predicts its partitions, and gathers a contribution for the reducer in each round.

Some thousand labelled events of a round go as rows, for all the parts to learn. It learns the others itself, in a local
copy of the model, and sends the sufficient statistics, or `evidence`. Where that cannot be, as with late labels, they
all go as rows. A run is its work from one start in the model's offsets.

The reducer is the one learner that merges all contributions and writes the model. The live model is its weights right
now, and `served` is the latest state that has been read from it. `sources` say where events stand in Kafka. `stamps`
are their ids and times, by which late labels find them, and are None without a topic of labels. `logged` are predicted
events with the features that they had then. A label of NaN is missing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...learner.answer import Arrival, Decisions
from ...learner.labels.stamps import NO_ID, Stamps
from ...learner.monitoring.unknown_keys import UnknownKeySample
from ...learner.pipeline import build_pipeline
from ...learner.sources import Sources
from ...learner.stage import Context, OperatorStates, Role
from ...model.arrays import Aligned, Array, State, nest
from ...model.local_model import LocalModel, can_learn_locally
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ..follower import Served
from ..late_labels import late_labels, rejected_by_learner, stamps_of
from ..records.answers import Answers, Rejected
from ..records.events import Events
from ..records.record import Record, sources_of
from ..session import Session
from .contribution import Contribution

ROUND_EVENTS = 16_384  # at most, from one contribution to the next. More save CPU, and leave the model staler
_ROWS_PER_ROUND = 1024  # more teach the trees and the network more, and cost the reducer more
_LONGEST_REASON = 300  # characters of a dead letter's reason that the reducer gets, to bound a contribution


@dataclass(frozen=True, eq=False)
class _LateRecords(Aligned):
    """Labels, or reports of where candidates were shown."""

    ids: Array
    times: Array
    values: Array


class MapperSession(Session):
    """Call `begin` first."""

    role = Role.MAPPER
    _local: LocalModel | None = None  # while it learns in this round
    _served: Model  # what it predicts with otherwise

    def begin(self, run: str, served: Served, paused: bool) -> None:
        """Begin a run. It forgets all events, since those that the reducer has not merged will be read again."""
        context = Context(self.role, served.model, self.pipeline.context.policy, operator_states=served.operators)
        lasting = [stage for stage in (self.quantiles, self.policy) if stage is not None]
        self.pipeline = build_pipeline(context, {}, running=lasting)
        self._unknown_sample = self.pipeline.needed(UnknownKeySample)
        self._served = served.model
        self._snapshot = served.header.snapshot
        self._run = run
        self._unmerged: dict[int, State] = {}  # by its contribution's number, evidence that the live model lacks
        self._stride = 1  # one mini-batch in this many goes as rows
        self.begin_round(served, paused)

    def begin_round(self, served: Served, paused: bool) -> None:
        """Begin an empty contribution. It learns and corrects only from a live model, so that the guard has a say."""
        live = None if paused else served.live
        self._shared = live.model if live else None
        last_merged = live.merged.get(self._run, 0) if live else 0
        self._unmerged = {number: evidence for number, evidence in self._unmerged.items() if number > last_merged}
        self.pipeline.context.progress.paused = live is None
        self.pipeline.context.model = self._served
        self._may_learn = bool(self._shared and not self._inputs.label_topic and can_learn_locally(self._shared))
        self._local = None

        self.events = 0  # records taken in this round
        self._batches = 0
        self._rows: dict[str, list[Any]] = defaultdict(list)  # pieces, by their section of the contribution
        self._row_count = 0
        self._checksum = 0  # of the events that it learns itself
        self._unknown_keys = 0
        self._outcomes = Counter[str]()
        self._label_outcomes = Counter[str]()
        self._dead_letters: list[str] = []
        self._outcomes_before = Counter(self.outcomes)
        if self._may_learn and (self._unmerged or self._stride > 1):
            self._local_model()

    def _local_model(self) -> LocalModel:
        """This round's local model, which predicts once it is made: the live one, with the evidence that it lacks."""
        if self._local is None:
            assert self._shared
            self._local = LocalModel(self._shared, list(self._unmerged.values()))
            self.pipeline.context.model = self._local.model
        return self._local

    def use(self, model: Model, version: int, operators: OperatorStates) -> None:
        """Move on to another state of the reducer. A local model goes on predicting until its round ends."""
        self._served = model
        super().use(self._local.model if self._local else model, version, operators)

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        """Decode and answer a batch of records, and add them to this round's contribution."""
        self._decoder.want_unknown_values(self._unknown_sample.has_room)
        if self._inputs.label_topic:
            events, label_records = self._decoder.decode_both(records)
            stamps = stamps_of(events, self.schema, clock)
            rejected_labels = self._keep_late_labels(label_records, clock)
        else:
            events = self._decoder.decode(records)
            stamps = None
            rejected_labels = []
        self._count(events)
        self._count_unlearnable(events, stamps)
        sources = sources_of(events.records)
        if events.unknown_fields or self.pipeline.context.progress.unknown_columns:
            self._unknown_sample.add(events.rows, sources, events.unknown_by_place())
        predictions, decisions = self._predict(events, sources, stamps)
        answers = self._answers(events, predictions, rejected_by_learner(events) + rejected_labels, decisions)
        self._dead_letters += [reason[:_LONGEST_REASON] for _, reason in answers.rejected]
        self.events += len(records)
        self._unknown_keys += events.unknown_keys
        self.outcomes["predicted"] += len(events.records)
        return answers

    def _count_unlearnable(self, events: Events, stamps: Stamps | None) -> None:
        """Count for the reducer the events that have a bad label, and those with no label and no id to wait under."""
        unlearnable = np.isnan(events.rows.labels)
        if stamps is not None:
            unlearnable &= stamps.ids == NO_ID
        self._outcomes["bad_label"] += len(events.bad_labels)
        self._outcomes["unlabelled"] += int(unlearnable.sum()) - len(events.bad_labels)

    def _keep_late_labels(self, label_records: Events, clock: float) -> Rejected:
        """Keep the labels and the reports among these records for the reducer's join. Returns the dead letters."""
        late = late_labels(label_records, self.schema, clock)
        for name, (stamps, values) in {"labels": late.labels, "reports": late.reports}.items():
            self._keep(name, _LateRecords(stamps.ids, stamps.times, values))
        self._label_outcomes.update(tombstone=label_records.tombstones, unusable=len(late.rejected))
        return late.rejected

    def _predict(self, events: Events, sources: Sources, stamps: Stamps | None) -> tuple[Array, Decisions | None]:
        """Predict events a mini-batch at a time, and hand each on. Returns [n, outputs] and the decisions."""
        rows = self.observe(events.rows, Arrival.EVENT)
        arrival = Arrival.LABELLED_EVENT if stamps is None else Arrival.EVENT
        size = self.model.settings.online_batch_size
        predictions = np.empty((len(rows), self.model.task.outputs))
        decisions = []
        for start in range(0, len(rows), size):
            span = slice(start, start + size)
            answer = self.answer(rows[span], arrival)
            predictions[span] = answer.predictions
            if answer.decisions is not None:
                decisions.append(answer.decisions)
            self._hand_on(answer.logged, sources[span], None if stamps is None else stamps[span])
        return predictions, Decisions.join(decisions) if decisions else None

    def _hand_on(self, logged: LoggedPredictions, sources: Sources, stamps: Stamps | None) -> None:
        """Add a predicted mini-batch to the contribution: all of it as rows, or else by learning it locally."""
        self._batches += 1
        labelled = ~np.isnan(logged.labels)
        if self._unknown_sample.awaits_labels and labelled.any():
            self._unknown_sample.note_batch(logged[labelled], sources[labelled])
        is_sampled = self._batches % self._stride == self._stride // 2 and self._row_count < 2 * _ROWS_PER_ROUND
        if is_sampled or not self._may_learn:
            self._keep("events", logged.replace(signals=None))
            self._keep("sources", sources)
            if stamps is not None:
                self._keep("stamps", stamps)
            self._row_count += len(logged)
        elif labelled.any():
            if not labelled.all():
                logged = logged[labelled]
                sources = sources[labelled]
            self._local_model().learn(logged)
            self._checksum = (self._checksum + sources.checksum()) % 2**64

    def _keep(self, section: str, piece: Aligned) -> None:
        """Add rows to that section of this round's contribution."""
        if len(piece):
            self._rows[section].append(piece)

    def end_round(self, number: int, **about: Any) -> tuple[Contribution, State]:
        """This round's contribution, and its arrays. `begin_round` must follow.

        `about` are the contribution's fields that only the agent knows, such as the offsets.
        """
        evidence = self._local.evidence() if self._local else {}
        if evidence:
            self._unmerged[number] = evidence
        sections = {name: type(pieces[0]).join(pieces).state() for name, pieces in self._rows.items()}
        outcomes = Counter(self.outcomes) - self._outcomes_before + self._outcomes
        del outcomes["predicted"]  # the reducer counts those as it learns them
        task = self.model.task
        seen_keys = self._decoder.unknown_keys.seen
        contribution = Contribution(
            run=self._run,
            number=number,
            snapshot=self._snapshot,
            label_unit=(task.label_mean, task.label_scale),
            checksum=self._checksum,
            outcomes=outcomes,
            label_outcomes=self._label_outcomes,
            dead_letters=[reason.encode(errors="backslashreplace") for reason in self._dead_letters],
            unknown_keys=self._unknown_keys,
            named_keys=[key.encode(errors="backslashreplace") for key in seen_keys],
            unknown_columns=self.pipeline.context.progress.unknown_columns,
            **about,
        )
        seen_keys.clear()
        self._stride = max(math.ceil(self.events / _ROWS_PER_ROUND), 1)
        return contribution, nest(**sections, evidence=evidence)
