"""Progress on standard error, and tables on standard output."""

import itertools
import re
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from ..bootstrap.report import Observer
from ..model.data.schema import Entity, Schema
from ..model.data.values import BINARY_CLASSES
from ..model.features.entities.names import span_name
from ..model.losses import loss_of

_TERMINAL_SILENCE_SECONDS = 5.0  # after which someone who watches may think that it hangs
_LOG_SILENCE_SECONDS = 30.0  # longer, so as not to fill a log
_LOOK_SECONDS = 0.5  # between looks at whether it has been silent; short against both
_REGRESSIONS = {
    "poisson": "counts, with the poisson loss; --loss squared or --task multiclass overrides",
    "tweedie": "amounts, with the tweedie loss; --loss overrides",
}


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a user's data cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print rows of equal length in aligned columns."""
    cells = [list(map(printable, map(str, row))) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_scores(title: str, by_model: Mapping[str, Mapping[str, float]]) -> None:
    """Print models side by side, with a row for each score."""
    rows = [[title, *by_model]]
    for name in dict.fromkeys(itertools.chain.from_iterable(by_model.values())):
        cells = [f"{scores[name]:.4f}" if name in scores else "" for scores in by_model.values()]
        rows.append([name, *cells])
    print_table(rows)


def _entity_row(key: Entity) -> tuple[str, str, str]:
    return key.name, ", ".join(map(span_name, key.half_lives)), ", ".join(key.numbers)


def _task_text(schema: Schema) -> str:
    """The task that was inferred, and the flag that would override it."""
    if schema.task == "multiclass":
        return f"{len(schema.classes)} classes; --task overrides"
    if schema.task == "regression":
        return _REGRESSIONS.get(schema.loss, f"regression, with the {loss_of(schema).name} loss; --loss overrides")
    if schema.classes == BINARY_CLASSES:
        return "binary"
    return f"binary; the positive class is {schema.classes[1]!r}, and --positive overrides"


def _sentences(*texts: str | None) -> str:
    return ". ".join(filter(None, texts))


def _column_rows(schema: Schema, notes: dict[str, str]) -> list[tuple[str, str, str]]:
    """Each column's name, its role, and what to know of it: its entry in `notes`, and what the schema adds."""
    rows = [(schema.label, "label", _sentences(_task_text(schema), notes.get(schema.label)))]
    if schema.id:
        rows.append((schema.id, "id", ""))
    if schema.time:
        rows.append((schema.time, "time", "its hour and weekday are features"))
    for role in ("weight", "baseline", "exposure"):
        if name := getattr(schema, role):
            rows.append((name, role, ""))
    notes = dict(notes)
    for name, direction in schema.monotone.items():
        notes[name] = f"monotone: as it rises, the prediction never {'falls' if direction > 0 else 'rises'}"
    if schema.init_score:
        notes[schema.init_score] = _sentences("the init score, to build on", notes.get(schema.init_score))
    for name in schema.candidates:
        notes[name] = _sentences("of the candidate", notes.get(name))
    if schema.position:
        notes[schema.position] = _sentences("the position that it was shown in", notes.get(schema.position))
    for name, length in schema.vectors.items():
        notes[name] = _sentences(f"of {length:,} numbers", notes.get(name))
    single_numbers = [name for name in schema.numeric if schema.column_of(name) == name]
    by_role = schema.by_kind | {"numeric": single_numbers, "vector": schema.vectors, "ignored": schema.ignored}
    related = schema.related_features
    for role, names in by_role.items():
        rows += [(name, role, notes.get(name, "")) for name in names if name not in related]
    return rows


def _related_rows(schema: Schema) -> list[tuple[str, str, str]]:
    """A row for each related feature. The first of a source has its name and its kind."""
    rows = []
    for source in schema.related:
        kind = f"lookup by {'+'.join(source.keys)}" if source.is_lookup else "activity"
        first, *others = (feature.name for feature in source.features)
        rows += [(source.name, kind, first), *(("", "", name) for name in others)]
    return rows


class Display(Observer):
    """A bar for each step on a terminal; elsewhere a line when it ends."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        self._bars = Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), redirect_stdout=False)
        self._tasks: dict[str, TaskID] = {}
        self._done: set[str] = set()
        self._ended = threading.Event()
        self._started = time.monotonic()
        self._spoke = self._started  # when something was last shown

    def __enter__(self) -> Self:
        threading.Thread(target=self._break_silences, name="display", daemon=True).start()
        return self

    def _break_silences(self) -> None:
        """Say "Still working" after each long silence. Imports and compilations show no progress."""
        longest_silence = _TERMINAL_SILENCE_SECONDS if sys.stderr.isatty() else _LOG_SILENCE_SECONDS
        while not self._ended.wait(_LOOK_SECONDS):
            now = time.monotonic()
            if now - self._spoke > longest_silence:
                self._spoke = now
                self._bars.console.print(f"Still working, after {now - self._started:.0f} s", highlight=False)

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._tasks:
            self._bars.stop()

    def advance(self, step: str, done: int, total: int, note: str = "") -> None:
        """Show that `done` of the `total` units of `step` are done."""
        if sys.stderr.isatty():
            if step not in self._tasks:
                self._bars.start()
                self._tasks[step] = self._bars.add_task(step)
            self._bars.update(self._tasks[step], completed=done, total=total, description=f"{step} {note}")
            self._spoke = time.monotonic()
        elif done >= total and step not in self._done:
            self._done.add(step)
            self._spoke = time.monotonic()
            click.echo(f"{step}: {done:,}/{total:,} {note}".rstrip(), err=True)

    def schema(self, schema: Schema, notes: dict[str, str], unlabelled_rows: int) -> None:
        """Print the schema that was inferred, with the flags that would change it."""
        print_table([("column", "role", ""), *_column_rows(schema, notes)])
        click.echo("--categorical, --numeric, --text, --list and --ignore change a column's role.")
        if schema.token_columns:
            click.echo(f"A text or list is read up to {schema.max_tokens} words or items; --max-tokens changes that.")
        if schema.related:
            click.echo()
            print_table([("related table", "", "features"), *_related_rows(schema)])
            click.echo("--related-key names a table's keys. In brackets is the half-life of a count or a mean.")
        if schema.keys:
            click.echo()
            print_table([("entity", "half-lives", "compared with its usual"), *map(_entity_row, schema.keys)])
            click.echo("--entity names the entities, and --no-memory uses none.")
        if unlabelled_rows and schema.keys:
            click.echo(f"Rows that are counted but have no label: {unlabelled_rows:,}")
        elif unlabelled_rows:
            click.echo(f"Rows left out for having no label: {unlabelled_rows:,}")
        click.echo()
