"""Progress on standard error, and tables on standard output."""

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

_LONGEST_SILENCE = 5.0
_REGRESSIONS = {
    "poisson": "counts, with the poisson loss; --loss squared or --task multiclass overrides",
    "tweedie": "amounts, with the tweedie loss; --loss overrides",
}


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_scores(title: str, by_model: Mapping[str, Mapping[str, float]]) -> None:
    """Models side by side, with a row for each score."""
    names = dict.fromkeys(name for scores in by_model.values() for name in scores)
    rows = [[name, *(f"{s[name]:.4f}" if name in s else "" for s in by_model.values())] for name in names]
    print_table([[title, *by_model], *rows])


def _entity_row(key: Entity) -> tuple[str, str, str]:
    return key.name, ", ".join(map(span_name, key.half_lives)), ", ".join(key.numbers)


class Display(Observer):
    """A bar for each step on a terminal; elsewhere a line when it ends."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        self._bars = Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), redirect_stdout=False)
        self._tasks: dict[str, TaskID] = {}
        self._done: set[str] = set()
        self._ended, self._started = threading.Event(), time.monotonic()
        self._spoke = self._started

    def __enter__(self) -> Self:
        threading.Thread(target=self._break_silences, name="display", daemon=True).start()
        return self

    def _break_silences(self) -> None:
        """Imports and the first compilation of a loop make no progress that could be shown."""
        while not self._ended.wait(0.5):
            if (now := time.monotonic()) - self._spoke > _LONGEST_SILENCE * (1 if sys.stderr.isatty() else 6):
                self._spoke = now
                self._bars.console.print(f"Still working, after {now - self._started:.0f} s", highlight=False)

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._tasks:
            self._bars.stop()

    def advance(self, step: str, done: int, total: int, note: str = "") -> None:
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
        task = schema.task
        if task == "binary" and schema.classes != BINARY_CLASSES:
            task = f"binary; the positive class is {schema.classes[1]!r}, and --positive overrides"
        elif task == "multiclass":
            task = f"{len(schema.classes)} classes; --task overrides"
        elif task == "regression":
            task = _REGRESSIONS.get(schema.loss, f"regression, with the {loss_of(schema).name} loss; --loss overrides")
        rows = [
            ("column", "role", ""),
            (schema.label, "label", ". ".join(filter(None, (task, notes.get(schema.label))))),
        ]
        rows += [(schema.id, "id", "")] if schema.id else []
        rows += [(schema.time, "time", "its hour and weekday are features")] if schema.time else []
        rows += [(name, role, "") for role in ("weight", "baseline", "exposure") if (name := getattr(schema, role))]
        for name, direction in schema.monotone.items():
            notes = notes | {
                name: f"monotone: as it rises, the prediction never {'falls' if direction > 0 else 'rises'}"
            }
        for name in (*schema.candidates, *filter(None, [schema.position])):
            about = "the position that it was shown in" if name == schema.position else "of the candidate"
            notes = notes | {name: ". ".join(filter(None, (about, notes.get(name))))}
        for role, names in (schema.by_kind | {"ignored": schema.ignored}).items():
            rows += [(name, role, notes.get(name, "")) for name in names]
        print_table(rows)
        click.echo("--categorical, --numeric, --text, --list and --ignore change a column's role.")
        if schema.token_columns:
            click.echo(f"A text or list is read up to {schema.max_tokens} words or items; --max-tokens changes that.")
        if schema.keys:
            click.echo()
            print_table([("entity", "half-lives", "compared with its usual"), *map(_entity_row, schema.keys)])
            click.echo("--entity names the entities, and --no-memory uses none.")
        if unlabelled_rows and schema.keys:
            click.echo(f"Rows that are counted but have no label: {unlabelled_rows:,}")
        elif unlabelled_rows:
            click.echo(f"Rows left out for having no label: {unlabelled_rows:,}")
        click.echo()
