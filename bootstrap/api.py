"""`bootstrap`: a table in, version 1 out."""

import itertools
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..learner.related import MOST_QUEUED_ROWS
from ..model.data import columns
from ..model.data.reading import label_reader, speller
from ..model.data.schema import Schema
from ..model.data.values import id_hashes
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.settings import ModelSettings, Settings
from ..store.directory import VersionStore
from ..store.version import Progress, RelatedProgress
from .entities import with_entities
from .examination import Examined, Stretch
from .long_table import split, train_long
from .report import Observer, Report
from .settings import ColumnSettings, DeviceSettings, RelatedSettings, TableSettings
from .tables.captured import Captured
from .tables.given_roles import named_entities
from .tables.source import TableReader, TableSource
from .tables.survey import Clock, DerivingClock
from .training import Trained
from .unused import refuse_unused_by_training
from .workers import join_workers

if TYPE_CHECKING:
    from ..model.features.related.related_features import RelatedFeatures

log = logging.getLogger(__name__)
SETTINGS = (TableSettings, ColumnSettings, RelatedSettings, DeviceSettings, ModelSettings)


def bootstrap(table: TableSource, *, label: str, out: str | os.PathLike[str], **settings: Any) -> Report:
    """Train a model on `table` and save it as version 1 in the directory `out`.

    `table` is a path, a polars or pandas frame, a list of dictionaries or a dictionary of columns. `settings` are the
    flags of `deepgbm bootstrap`, with underscores: `time="ts"`, `ignore=["email"]`, `related={"clicks": frame}`.
    """
    Settings.refuse_unknown(settings, *SETTINGS)
    refuse_unused_by_training(Given(settings), table)
    return bootstrap_observed(table, VersionStore(out), settings | {"label": label}, Observer())


def bootstrap_observed(source: TableSource, store: VersionStore, values: dict[str, Any], observer: Observer) -> Report:
    """As `bootstrap`, with the settings in `values`, and with its progress told to `observer`."""
    if store.stamps():
        raise DeepGBMError(
            f"{store.directory} already holds a model; give another --out, "
            "or make its next version with `deepgbm bootstrap --replace`"
        )
    with store.doing("write to"):
        store.folder.check_writable()  # now, rather than after training
    trained, is_first_worker = train_on_table(source, values, observer)
    if not is_first_worker:
        return trained.report
    store.write(trained.first_version())
    return replace(trained.report, version=1)


def train_on_table(
    source: TableSource, values: dict[str, Any], observer: Observer, replaced: Schema | None = None
) -> tuple[Trained, bool]:
    """Train a model without saving it. Also says whether this is the first worker, which is the one that saves it.

    `replaced` is the schema of the model whose place it is to take.
    """
    settings = ModelSettings.among(values)
    ColumnSettings.among(values)  # so that a bad setting is refused before the workers meet
    with join_workers(DeviceSettings.among(values).device) as workers:
        is_first_worker = workers.rank == 0
        if not is_first_worker:
            observer = Observer()  # a silent one
        examined = Examined.of(source, values, replaced)
        survey = examined.survey
        captured = survey.source.captured
        total_rows = survey.rows
        clock = _clock_for_raw_table(examined)
        head, rest = split(examined.stretches(), survey.source.settings.memory_rows)
        schema, related, head, rest = _with_related(examined, head, rest, observer)
        head_rows, head_arrivals = head
        entities = named_entities(survey.sample, examined.columns)
        schema = with_entities(schema, head_rows, head_arrivals, entities, settings)
        observer.schema(schema, examined.notes, int(np.isnan(head_rows.labels).sum()))
        if survey.is_whole:
            rest = iter(())  # so that the table's own memory is let go
        else:
            log.info("the schema rests on a sample of %s of the %s rows", f"{len(survey.sample):,}", f"{total_rows:,}")
        del examined, survey
        trained = replace(train_long(head, rest, total_rows, schema, settings, observer, workers), clock=clock)
        if related:
            related.shorten_queues(MOST_QUEUED_ROWS)
            trained = replace(trained, related=related.state())
        if captured:
            trained = _going_on_from(captured, trained)
        if related:
            trained.progress.related = _captured_places(schema, values)
        return trained, is_first_worker


def _with_related(
    examined: Examined, head: Stretch, rest: Iterator[Stretch], observer: Observer
) -> tuple[Schema, "RelatedFeatures | None", Stretch, Iterator[Stretch]]:
    """Choose the related features on the `head`. Returns the schema, their state, and the rows with those features.

    The state moves on as the rest is read.
    """
    choice = examined.related
    if choice is None:
        return examined.schema, None, head, rest
    schema = choice.chosen_schema(*head, observer)
    features = choice.features(schema)
    stretches = (
        (choice.observed(rows, schema, features), arrivals) for rows, arrivals in itertools.chain([head], rest)
    )
    return schema, features, next(stretches), stretches


def _clock_for_raw_table(examined: Examined) -> Clock | None:
    """The clock that puts the table in the order in which it was learned, even when it is read again underived."""
    clock = examined.survey.clock
    if clock and examined.schema.derived:
        return DerivingClock(clock.column, clock.flag, clock.time_format, clock, examined.schema)
    return clock


def _going_on_from(captured: Captured, trained: Trained) -> Trained:
    """`trained`, set to go on in the topics where the capture ended, with the labels that came before their events."""
    schema = trained.model.schema
    early = trained.early
    if captured.early_labels:
        ids, raw_labels, times = zip(*captured.early_labels, strict=True)
        labels = np.array(columns.each(label_reader(schema), raw_labels, schema.label, {}))
        usable = ~np.isnan(labels)
        added = {"ids": id_hashes(ids, speller(schema)), "labels": labels, "times": np.array(times)}
        early = {name: np.append(early.get(name, array[:0]), array[usable]) for name, array in added.items()}
    return replace(trained, progress=Progress(offsets=captured.offsets, topic_ids=captured.topic_ids), early=early)


def _captured_places(schema: Schema, values: dict[str, Any]) -> dict[str, RelatedProgress]:
    """Where each related source whose table was captured is to go on in its topic."""
    tables = dict(RelatedSettings.among(values).related)
    places = {}
    for source in schema.related:
        captured = TableReader(tables[source.name], TableSettings.among(values)).captured
        if captured and len(captured.offsets) == 1:
            [(topic, offsets)] = captured.offsets.items()
            places[source.name] = RelatedProgress(topic=topic, topic_id=captured.topic_ids.get(topic), offsets=offsets)
    return places
