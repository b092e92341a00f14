"""Finds a table's files, and the columns that their folders' names give, as city=Leeds does (Hive partitioning).

A table's `source` is a file, a folder or a glob.
"""

import glob
import itertools
import re
import urllib.parse
from pathlib import Path

import polars as pl

from ...model.errors import DeepGBMError

FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
}
# What each kind of versioned table has in its folder.
_VERSIONED = {"Delta": "_delta_log", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie"}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"  # a folder's name for a missing value
_PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,15})$"


def file_format(path: Path) -> str | None:
    """The format that the file's name says, with or without .gz, or None."""
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def find_files(source: Path) -> list[Path]:
    """The file itself, or the tables in a folder or a glob, with part-2 before part-10."""
    if source.is_dir():
        found = [path for path in source.rglob("*") if _is_part_of_table(path.relative_to(source))]
    elif source.exists():
        return [source]
    else:
        found = [Path(name) for name in glob.glob(str(source), recursive=True)]  # noqa: PTH207
    files = [path for path in found if path.is_file()]
    if not files:
        raise DeepGBMError(f"there is no CSV, TSV, Parquet or JSON Lines table at {source}")
    _refuse_versioned(files)
    return sorted(files, key=_natural_sort_key)


def _is_part_of_table(path: Path) -> bool:
    """For a path within a table's folder. Spark and its like keep their bookkeeping under names with . or _ first."""
    is_bookkeeping = any(name.startswith((".", "_")) for name in path.parts)
    return not is_bookkeeping and file_format(path) is not None and path.suffix.lower() != ".txt"


def _natural_sort_key(path: Path) -> str:
    """The path with its numbers padded by zeros, so that they sort by their value."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def _refuse_versioned(files: list[Path]) -> None:
    """Refuse the files of a Delta, Iceberg or Hudi table, since they also hold rows that were changed or deleted."""
    folders = set()
    for path in files:
        folders.update(path.absolute().parents)
    for folder in sorted(folders):
        for name, mark in _VERSIONED.items():
            if any(folder.glob(mark)):
                raise DeepGBMError(f"{folder} is a {name} table, which is not read; export its current rows as Parquet")


def partition_values(source: Path, files: list[Path]) -> pl.DataFrame | None:
    """A row for each file, from the folders below `source` that are named COLUMN=VALUE. None if there are none."""
    if source.exists():
        root = source.parts
    else:  # a glob, whose folders count from its first wildcard
        root = tuple(itertools.takewhile(lambda part: not glob.has_magic(part), source.parts))
    rows = [_named_values(path.parts[len(root) : -1]) for path in files]
    columns = []
    for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
        column = pl.Series(name, [row.get(name) for row in rows], pl.String).replace(_NO_PARTITION, None)
        columns.append(column.cast(pl.Int64) if column.str.contains(_PLAIN_INTEGER).all() else column)
    return pl.DataFrame(columns) if columns else None


def _named_values(folders: tuple[str, ...]) -> dict[str, str]:
    """The value of each column, from those of the folders that are named COLUMN=VALUE."""
    found = {}
    for folder in folders:
        name, equals_sign, value = folder.partition("=")
        if name and equals_sign:
            found[urllib.parse.unquote(name)] = urllib.parse.unquote(value)
    return found
