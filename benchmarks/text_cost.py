"""What texts and lists add to the CPU for an event, from JSON bytes to a learned mini-batch. The events are simulated.

python -m benchmarks.text_cost
"""

import time
from typing import Any

import numpy as np
import polars as pl

from deepgbm.bootstrap.api import train_on_table
from deepgbm.bootstrap.report import Observer
from deepgbm.model.threads import one_blas_thread
from deepgbm.online.learning_session import LearningSession
from deepgbm.online.records.record_batch import Received
from deepgbm.online.session import Session

from .tables import print_markdown
from .text_streams import listings, long_texts

OFFLINE = 4000
STREAMED = 20_480
FETCH = 512
COLUMNS = {
    "two categories and two numbers": [],
    "and up to 3 tags": ["tags"],
    "and a title of 6 words": ["title"],
    "and both": ["title", "tags"],
    "and a text of 100 words": ["text"],
}


def microseconds(session: Session, records: list[Any]) -> float:
    session.warm_up()
    with one_blas_thread():
        started = time.process_time()
        for start in range(0, len(records), FETCH):
            session.take(records[start : start + FETCH], 0)
        return (time.process_time() - started) / len(records) * 1e6


def costs(frame: pl.DataFrame) -> list[str]:
    """The least of three runs. There are no refits, whose share falls as a model ages."""
    trained, _ = train_on_table(frame[:OFFLINE], {"label": "label", "refit_every": 0}, Observer())
    lines = enumerate(frame[OFFLINE:].write_ndjson().encode().splitlines())
    records = [Received("events", 0, offset, None, None, line, ()) for offset, line in lines]
    learning = min(microseconds(LearningSession(trained.first_version()), records) for _ in range(3))
    scoring = min(microseconds(Session(trained.model, 1), records) for _ in range(3))
    return [f"{learning:.1f}", f"{scoring:.1f}"]


def main() -> None:
    random = np.random.default_rng(0)
    count = OFFLINE + STREAMED
    frame = listings(random, count).with_columns(long_texts(random, 2 * count)["text"])
    plain = "seller", "city", "size", "age", "label"
    rows = ([name, *costs(frame.select(*plain, *more))] for name, more in COLUMNS.items())
    print_markdown(["columns", "learner, µs/event", "scorer, µs/event"], rows)


if __name__ == "__main__":
    main()
