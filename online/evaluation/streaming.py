"""Sends a backtest's rows after the warm-up to a learning session, as a topic of events and one of labels would.

A row's number serves as its offset and, where labels come late, as the id by which the session's join finds it.
"""

from collections.abc import Iterator

import numpy as np

from ...bootstrap.encoding import blocks
from ...bootstrap.replay import Step
from ...bootstrap.report import Observer
from ...learner.labels.stamps import NO_ID, Stamps
from ...learner.sources import Sources
from ...model.arrays import Array
from ...model.data.schema import Rows
from ..learning_session import LearningSession
from .replay import Replay
from .stretches import Stretches

_LABELLED_ROWS_AT_ONCE = 256  # between two looks at the stacker's weights, where each row brings its label


def stream(replay: Replay, session: LearningSession, observer: Observer) -> tuple[Array, Array]:
    """Stream the table through `session`.

    Returns the predictions [streamed rows, outputs], and the stacker's weights [looks, scores] along the way.
    """
    if replay.event_times is None:
        pieces = _with_prompt_labels(replay, session)
    else:
        pieces = _with_late_labels(replay, replay.event_times, session)
    predictions = []
    weights = []
    done = 0
    for piece in pieces:
        predictions.append(piece)
        weights.append(list(session.model.stacker_weights().values()))
        done += len(piece)
        observer.advance("Stream", done, len(replay.rows) - replay.warmup)
    return np.concatenate(predictions), np.array(weights)


def _with_prompt_labels(replay: Replay, session: LearningSession) -> Iterator[Array]:
    """Yield the predictions piece by piece, where each row brings its label. That counts from the next block on."""
    if replay.block == 1:
        for span in blocks(len(replay.rows), _LABELLED_ROWS_AT_ONCE, replay.warmup):
            yield session.take_rows(replay.rows[span], _sources(span), _times(replay, span))
        return
    for step in replay.steps():
        session.flush()
        yield session.take_labelled_block(replay.rows[step.events], _sources(step.events), _times(replay, step.events))


def _with_late_labels(replay: Replay, event_times: Array, session: LearningSession) -> Iterator[Array]:
    """Yield the predictions piece by piece, where labels come apart from their events, at their own times."""
    steps = replay.steps()
    if replay.block > 1:
        for step in steps:
            yield _take_step(replay, event_times, step, session)
        return
    stretches = Stretches(replay, event_times, steps)
    start = 0
    while start < len(steps):
        stop = stretches.stop(start, *session.to_spare())
        if stop > start + 1:
            yield _take_stretch(replay, event_times, steps[start:stop], session)
        else:
            yield _take_step(replay, event_times, steps[start], session)
        start = max(stop, start + 1)


def _take_stretch(replay: Replay, event_times: Array, steps: list[Step], session: LearningSession) -> Array:
    """Send several steps in one call, which gives the same predictions as `_take_step` would for each in turn."""
    events = slice(steps[0].events.start, steps[-1].events.stop)
    labels = np.concatenate([step.labels for step in steps])
    outcomes = replay.rows.labels[events], replay.settled_times[events]
    return session.take_among_labels(*_events(replay, event_times, events), _labels(replay, labels), outcomes)


def _take_step(replay: Replay, event_times: Array, step: Step, session: LearningSession) -> Array:
    """Send the step's labels, end the waits that are over, and then return the predictions for its events."""
    session.take_labels(*_labels(replay, step.labels))
    session.advance(replay.now(step.events.start))
    if replay.block > 1:  # all that is known counts for the block, however few labels that is
        session.flush()
    return session.take_block(*_events(replay, event_times, step.events))


def _labels(replay: Replay, numbers: Array) -> tuple[Stamps, Array]:
    """The labels of the rows with these `numbers`, with their ids and times."""
    return Stamps.numbered(numbers, replay.label_times[numbers]), replay.rows.labels[numbers]


def _events(replay: Replay, event_times: Array, span: slice) -> tuple[Rows, Sources, Stamps]:
    """The rows of `span` as events without labels, with their offsets, ids and times."""
    numbers = np.arange(span.start, span.stop)
    stamps = Stamps.numbered(numbers, event_times[span])
    if replay.true_labels is not None:
        stamps.ids[np.isinf(replay.settled_times[span])] = NO_ID  # so that a repeat gets no default label
    return replay.rows[span].replace(labels=np.full(len(numbers), np.nan)), _sources(span), stamps


def _times(replay: Replay, span: slice) -> Array | None:
    """When the rows of `span` happened, if the table says so."""
    return None if replay.row_times is None else replay.row_times[span]


def _sources(span: slice) -> Sources:
    """The rows of `span` as records of partition 0."""
    offsets = np.arange(span.start, span.stop)
    return Sources(np.zeros_like(offsets), offsets)
