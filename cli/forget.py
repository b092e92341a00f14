"""`deepgbm forget`: reads the values to erase, from arguments and from a file."""

import csv
from pathlib import Path

import click

from ..model.data.values import shown
from ..model.errors import DeepGBMError
from ..online.forgetting import forget
from ..store.directory import VersionStore


def forget_values(directory: str, pairs: tuple[str, ...], file: Path | None) -> None:
    values = _values_in(file) if file else {}
    for pair in pairs:
        column, equals, value = pair.partition("=")
        if not equals:
            raise DeepGBMError(f"give COLUMN=VALUE, and not {shown(pair)}")
        values.setdefault(column, []).append(value)
    count = sum(map(len, values.values()))
    if not count:
        raise DeepGBMError("give COLUMN=VALUE, or a --file with values")
    header, earlier = forget(VersionStore(directory), values)
    erased = f"{count:,} {'value is' if count == 1 else 'values are'} erased"
    click.echo(f"Saved version {header.version} in {directory}: {erased}, also from the {earlier} before it")


def _values_in(path: Path) -> dict[str, list[str]]:
    """The values of a CSV file's only column, by its header. With more columns, it would be easy to erase a city."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.reader(file, strict=True) if any(cell.strip() for cell in row)]
    except UnicodeError:
        raise DeepGBMError(f"cannot read {path}: save it as CSV in UTF-8") from None
    except (OSError, csv.Error) as error:
        raise DeepGBMError(f"cannot read {path}: {error}") from None
    if len(rows) < 2 or any(len(row) > 1 for row in rows):
        raise DeepGBMError(f"{path} must have one column: its name on the first line, and then a value on each")
    column, *values = (cell for [cell] in rows)
    return {column.strip(): values}
