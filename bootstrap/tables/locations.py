"""Finds a table's files, and what their folders' names say."""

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
_VERSIONED = {"Delta": "_delta_log", "Iceberg": "metadata/*.metadata.json*", "Hudi": ".hoodie"}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def file_format(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def find_files(source: Path) -> list[Path]:
    """The file itself, or the tables in a folder or a glob, with part-2 before part-10."""
    if source.is_dir():
        # Spark and its like keep their bookkeeping under names that start with . or _
        found = [p for p in source.rglob("*") if not any(n[0] in "._" for n in p.relative_to(source).parts)]
        found = [path for path in found if file_format(path) and path.suffix.lower() != ".txt"]
    elif source.exists():
        return [source]
    else:
        found = [Path(name) for name in glob.glob(str(source), recursive=True)]  # noqa: PTH207
    if not (files := [path for path in found if path.is_file()]):
        raise DeepGBMError(f"there is no CSV, TSV, Parquet or JSON Lines table at {source}")
    _refuse_versioned(files)
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def _refuse_versioned(files: list[Path]) -> None:
    """Such a folder also holds rows that were since changed or deleted."""
    for folder in sorted({folder for path in files for folder in path.absolute().parents}):
        for name, mark in _VERSIONED.items():
            if any(folder.glob(mark)):
                raise DeepGBMError(f"{folder} is a {name} table, which is not read; export its current rows as Parquet")


def partition_values(source: Path, files: list[Path]) -> pl.DataFrame | None:
    """A row for each file, from the folders below `source` that are named COLUMN=VALUE."""
    fixed = len(list(itertools.takewhile(lambda part: not glob.has_magic(part), source.parts)))
    named = [
        [part.partition("=") for part in path.parts[len(source.parts) if source.exists() else fixed : -1]]
        for path in files
    ]
    rows = [
        {urllib.parse.unquote(name): urllib.parse.unquote(value) for name, _, value in own if name and _}
        for own in named
    ]
    if not (names := dict.fromkeys(itertools.chain.from_iterable(rows))):
        return None
    columns = (
        pl.Series(name, [row.get(name) for row in rows], pl.String).replace(_NO_PARTITION, None) for name in names
    )
    return pl.DataFrame([c.cast(pl.Int64) if c.str.contains(r"^(0|-?[1-9]\d{0,15})$").all() else c for c in columns])
