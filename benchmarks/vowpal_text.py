"""Vowpal Wabbit on a table with texts and lists, tuned in hindsight."""

import itertools
import re
from typing import Any

import numpy as np
import polars as pl
from vowpalwabbit import pyvw

from deepgbm.model import scores
from deepgbm.model.arrays import Array
from deepgbm.model.data.schema import Schema
from deepgbm.model.features.text.lists import items
from deepgbm.model.losses import loss_of
from deepgbm.online.evaluation.replay import Replay

from .vowpal import Vowpal

_OPTIMISERS = "-l 0.1", "-l 0.25", "-l 0.5", "-l 1", "-l 3", "--ftrl --ftrl_alpha 0.1 --ftrl_beta 1", "--coin"
_CONSTANT_RATES = "--sgd --power_t 0 -l 0.005", "--sgd --power_t 0 -l 0.02", "--sgd --power_t 0 -l 0.1"
_INTERACTIONS = {"text": "--ngram t2", "list": "-q ll"}
_WORD = re.compile(r"[\u3040-\u9fff]|\w+|[!?%@#$]")  # Han and kana by the character


def tuned_losses(replay: Replay) -> tuple[float, float]:
    """The least loss in blocks and the least event by event, each over all settings."""
    schema = replay.schema
    labels = replay.rows.labels
    warmup = replay.warmup
    lines = _lines(replay.table.frame, schema, warmup)
    together = ["", *(option for kind, option in _INTERACTIONS.items() if kind in schema.other)]
    settings = list(map(" ".join, itertools.product(_OPTIMISERS + _CONSTANT_RATES, together)))

    def least(block: int) -> float:
        return min(_loss(lines, schema, labels, setting, warmup, block) for setting in settings)

    return least(replay.block), least(1)


def _lines(frame: pl.DataFrame, schema: Schema, warmup: int) -> list[str]:
    plain = frame.select(*schema.numeric, *schema.categorical, label=pl.int_range(len(frame)))
    writer = Vowpal(plain[:warmup], "label", True, "")
    columns = [[writer.features(row[:-1]) for row in plain.iter_rows()]]
    for index, name in enumerate(schema.other.get("text", ())):
        columns.append([f" |t{index} " + " ".join(_WORD.findall((text or "").lower())) for text in frame[name]])
    for index, name in enumerate(schema.other.get("list", ())):
        lists = (items(value, schema.max_tokens) for value in frame[name].to_list())
        columns.append(
            [f" |l{index} " + " ".join(f"i{str(i).encode().hex()}" for i in row_items) for row_items in lists]
        )
    return list(map("".join, zip(*columns, strict=True)))


def _loss(lines: list[str], schema: Schema, labels: Array, setting: str, warmup: int, block: int) -> float:
    mean, scale = (0.0, 1.0) if schema.classes else (labels[:warmup].mean(), labels[:warmup].std())
    loss, written = {
        "binary": ("--loss_function logistic --link logistic", (2 * labels - 1).astype(int)),
        "multiclass": (f"--loss_function logistic --oaa {len(schema.classes)} --probabilities", labels.astype(int) + 1),
        "regression": ("", (labels - mean) / scale),
    }[schema.task]
    vw: Any = pyvw.Workspace(f"--quiet -b 22 {loss} {setting}")
    calls: Any = pyvw.pylibvw.vw

    def run(call: Any, line: str) -> list[float]:
        [example] = vw._parse(line)
        call(vw, example)
        said = example.get_scalars() if schema.task == "multiclass" else [example.get_simplelabel_prediction()]
        vw._finish_example(example)
        return said

    labelled = [f"{label}{line}" for label, line in zip(written.tolist(), lines, strict=True)]
    predictions = [run(calls.learn, line) for line in labelled[: None if block == 1 else warmup]][warmup:]
    for start in range(warmup + len(predictions), len(lines), block):
        predictions += [run(calls.predict, line) for line in lines[start : start + block]]
        for line in labelled[start : start + block]:
            run(calls.learn, line)
    vw.finish()
    return scores.mean_loss(loss_of(schema), np.array(predictions) * scale + mean, labels[warmup:])
