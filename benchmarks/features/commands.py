"""The commands that work on tables and model directories. A figure is a whole process's CPU, with its start."""

import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scripts.harness import DEEPGBM

from .cases import ROWS, SIZES, Case, Timing

_TRAINED_ROWS = 2000, ROWS // 5
_PREDICTED_ROWS = 100, ROWS // 5
_LIGHTGBM = sys.executable, "-m", "benchmarks.features.plain_lightgbm"
_LOADING = "LightGBM's script, predicting 100 rows"
PEERS = {
    "`bootstrap`": "LightGBM's script, training",
    "`backtest`": "LightGBM's script, training",
    "`predict`": "LightGBM's script, predicting",
    **dict.fromkeys(("`status`", "`columns`", "`forget`", "`replace`", "`export`"), _LOADING),
}


def process_seconds(*command: object) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise ChildProcessError(done.stderr)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _as_flags(settings: dict[str, Any]) -> list[str]:
    flags = ["--label=label"]
    for name, value in settings.items():
        if isinstance(value, dict):
            value = [f"{key}={path}" for key, path in value.items()]
        flags += [f"--{name.replace('_', '-')}={item}" for item in (value if isinstance(value, list) else [value])]
    return flags


def _first_rows(case: Case, rows: int) -> Path:
    path = case.folder / f"first-{rows}.parquet"
    case.table[:rows].write_parquet(path)
    return path


def _next_rows(case: Case, rows: int) -> Path:
    path = case.folder / f"next-{rows}.parquet"
    case.stream[:rows].drop("label").write_parquet(path)
    return path


def time_feature(case: Case) -> Iterator[Timing]:
    feature = case.feature
    for size, rows in zip(SIZES, _TRAINED_ROWS, strict=True):
        flags = *_as_flags(case.settings), "--out", case.folder / size
        yield Timing("`bootstrap`", size, process_seconds(*DEEPGBM, "bootstrap", _first_rows(case, rows), *flags))
    asked: list[object] = []
    if feature.explains:
        asked = ["--explain"]
    elif feature.quantiles:
        asked = feature.flags
    process_seconds(*DEEPGBM, "predict", case.model, _next_rows(case, 100), *asked)  # it may have to compile
    for size, rows in zip(SIZES, _PREDICTED_ROWS, strict=True):
        seconds = process_seconds(*DEEPGBM, "predict", case.model, _next_rows(case, rows), *asked)
        yield Timing("`predict`", size, seconds)


def time_other_commands(case: Case) -> Iterator[Timing]:
    """Those that need no feature, on the models that `time_feature` has made."""
    for size, rows in zip(SIZES, _TRAINED_ROWS, strict=True):
        model = case.folder / size
        challenger = shutil.copytree(case.model, case.folder / f"{size}-challenger")
        arguments = {
            "backtest": [_first_rows(case, rows), "--label=label"],
            "status": [model],
            "export": [model, "--mlflow", case.folder / f"{size}-exported"],
            "replace": [model, challenger, "--force"],
            "forget": [model, "c0=1"],
            "columns": [model, "--add", "coupon:categorical"],
        }
        for name, given in arguments.items():
            yield Timing(f"`{name}`", size, process_seconds(*DEEPGBM, name, *given))


def time_peers(plain: Case) -> Iterator[Timing]:
    model = plain.folder / "lightgbm.txt"
    for size, rows in zip(SIZES, _TRAINED_ROWS, strict=True):
        seconds = process_seconds(*_LIGHTGBM, "train", _first_rows(plain, rows), model)
        yield Timing(PEERS["`bootstrap`"], size, seconds)
    small, large = (process_seconds(*_LIGHTGBM, "predict", _next_rows(plain, rows), model) for rows in _PREDICTED_ROWS)
    for size, seconds in zip(SIZES, (small, large), strict=True):
        yield Timing(PEERS["`predict`"], size, seconds)
        yield Timing(_LOADING, size, small)
