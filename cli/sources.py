"""The models and tables that `compare` and `evaluate` are given by name."""

import re
import tempfile
from pathlib import Path
from typing import Any

from ..bootstrap.settings import TableSettings
from ..bootstrap.tables.source import read_table
from ..bootstrap.tables.table import Table
from ..online.predictor import Predictor
from .display import Display

TOPIC = "topic:"


def named_predictor(name: str) -> Predictor:
    versioned = re.fullmatch(r"(?s)(.+)@(\d{1,9})", name)
    return Predictor(versioned[1], int(versioned[2])) if versioned and not Path(name).exists() else Predictor(name)


def named_table(source: str, settings: dict[str, Any]) -> Table:
    if not source.startswith(TOPIC):
        return read_table(source, TableSettings.among(settings))
    from .topics import capture_counting

    with tempfile.TemporaryDirectory() as folder, Display() as display:
        out = Path(folder, "events.parquet")
        capture_counting(settings | {"events": source.removeprefix(TOPIC), "out": out}, display)
        return read_table(out, TableSettings())
