"""`bootstrap`: a table in, version 1 out."""

import logging
import os
from dataclasses import replace
from typing import Any

import numpy as np

from ..model.data import columns
from ..model.data.reading import label_reader, speller
from ..model.data.schema import Schema
from ..model.data.values import id_hashes
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.settings import ModelSettings, Settings
from ..store.directory import VersionStore
from ..store.version import Progress
from .entities import with_entities
from .examination import Examined
from .long_table import split, train_long
from .report import Observer, Report
from .settings import ColumnSettings, DeviceSettings, TableSettings
from .tables.captured import Captured
from .tables.inference import named_entities
from .tables.source import TableSource
from .tables.survey import DerivingClock
from .training import Trained
from .unused import refuse_unused_by_training
from .workers import join_workers

log = logging.getLogger(__name__)
SETTINGS = (TableSettings, ColumnSettings, DeviceSettings, ModelSettings)


def bootstrap(table: TableSource, *, label: str, out: str | os.PathLike[str], **settings: Any) -> Report:
    """Train a model on `table` and save it as version 1 in the directory `out`.

    `table` is a path, a polars or pandas frame, a list of dictionaries or a dictionary of columns. `settings` are the
    flags of `deepgbm bootstrap`, with underscores: `time="ts"`, `ignore=["email"]`, `seed=3`.
    """
    Settings.refuse_unknown(settings, *SETTINGS)
    refuse_unused_by_training(Given(settings), table)
    return bootstrap_observed(table, VersionStore(out), settings | {"label": label}, Observer())


def bootstrap_observed(source: TableSource, store: VersionStore, values: dict[str, Any], observer: Observer) -> Report:
    if store.stamps():
        raise DeepGBMError(
            f"{store.directory} already holds a model; give another --out, "
            "or make its next version with `deepgbm bootstrap --replace`"
        )
    with store.doing("write to"):
        store.folder.check_writable()  # now, rather than after training
    trained, leads = train_on_table(source, values, observer)
    if not leads:
        return trained.report
    store.write(trained.first_version())
    return replace(trained.report, version=1)


def train_on_table(
    source: TableSource, values: dict[str, Any], observer: Observer, replaced: Schema | None = None
) -> tuple[Trained, bool]:
    """Also says whether this is the worker that saves the model."""
    settings, _ = ModelSettings.among(values), ColumnSettings.among(values)
    with join_workers(DeviceSettings.among(values).device) as workers:
        observer = Observer() if workers.rank else observer
        examined = Examined.of(source, values, replaced)
        survey, notes = examined.survey, examined.notes
        captured, total, clock = survey.source.captured, survey.rows, survey.clock
        if clock and examined.schema.derived:  # it will be asked to order the raw table
            clock = DerivingClock(clock.column, clock.flag, clock.time_format, clock, examined.schema)
        head, rest = split(examined.stretches(), survey.source.settings.memory_rows)
        schema = with_entities(examined.schema, *head, named_entities(survey.sample, examined.columns), settings)
        observer.schema(schema, notes, int(np.isnan(head[0].labels).sum()))
        if survey.is_whole:
            rest = iter(())  # so that the table's own memory is let go
        else:
            log.info("the schema rests on a sample of %s of the %s rows", f"{len(survey.sample):,}", f"{total:,}")
        del examined, survey
        trained = replace(train_long(head, rest, total, schema, settings, observer, workers), clock=clock)
        return _going_on_from(captured, trained) if captured else trained, not workers.rank


def _going_on_from(captured: Captured, trained: Trained) -> Trained:
    schema, early = trained.model.schema, trained.early
    if captured.early_labels:
        ids, raw, times = zip(*captured.early_labels, strict=True)
        labels = np.array(columns.each(label_reader(schema), raw, schema.label, {}))
        arrays = {"ids": id_hashes(ids, speller(schema)), "labels": labels, "times": np.array(times)}
        early = {name: np.append(early.get(name, own[:0]), own[~np.isnan(labels)]) for name, own in arrays.items()}
    return replace(trained, progress=Progress(offsets=captured.offsets, topic_ids=captured.topic_ids), early=early)
