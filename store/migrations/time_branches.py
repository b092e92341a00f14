"""Up to format 3, an entity's key had a row in each of four time branches. This leaves it the one that the stream read.

A branch was a stretch of the events' time, begun by a clock jump, and they were saved as `eras`. A key's row in branch
`b` was filed under `key + b * _SALT`, and does not say what `b` is. Its time mostly tells. Where it does not, the row
is kept under each key that it may belong to: the others are never looked up, and are evicted as any idle key is.
A key that had only misdated events, or only one of the first four after a pause, may start anew.
"""

import numpy as np

from ...model.arrays import Array, State, nest, section, without
from ...model.features.entities.clock import FUTURE_MS, MOST_VOTES, NO_TIME, WINDOW, clock_state, time_of_day
from ..version import Version

_BRANCH = np.dtype([("start", "i8"), ("end", "i8"), ("forked_at", "i8"), ("weight", "i8"), ("is_current", "i8")])
_BRANCHES = 4
_SALT = np.uint64(0xD6E8FEB86659FD93)
_NO_ROW = -1


def upgraded(version: Version) -> Version:
    """The version with one row for each key of its entities, and with today's clock."""
    entities = section(version.arrays, "entities")
    if "clock" not in entities:
        return version
    arrays = without(version.arrays, "entities") | nest(entities=folded(entities))
    return Version(version.header, arrays, version.logs)


def folded(entities: State) -> State:
    """The entity features' state without time branches."""
    entities = dict(entities)
    recent_times = entities["clock"]
    if "eras" not in entities:
        latest = int(np.sort(recent_times)[WINDOW // 2])
        return entities | clock_state(recent_times, latest, support=0 if latest == NO_TIME else MOST_VOTES)

    branches = entities.pop("eras").view(_BRANCH)[:, 0]
    main = _main_branch(branches, recent_times)
    if branches["weight"][1]:  # the stream has jumped
        for name in {name.partition(".")[0] for name in entities if name.startswith("key")}:
            entities |= nest(**{name: _folded_table(section(entities, name), branches, main)})
    latest = int(branches["end"][main])
    is_in_main = (branches["start"][main] <= recent_times) & (recent_times <= latest)
    support = min(int(branches["weight"][main]), MOST_VOTES)
    return entities | clock_state(np.where(is_in_main, recent_times, latest), latest, support)


def _main_branch(branches: Array, recent_times: Array) -> int:
    """The branch that the stream goes on in: the one that it had got to after a pause, or else the heaviest."""
    now = np.sort(recent_times)[WINDOW // 2]
    holds_now = (branches["start"] <= now) & (now <= branches["end"])
    is_ahead = branches["end"] > branches["forked_at"]
    is_future = branches["start"] > np.maximum(time_of_day(), branches["forked_at"]) + FUTURE_MS
    weights = branches["weight"] * (holds_now & is_ahead & ~is_future)
    return int(weights.argmax() if weights.any() else branches["weight"].argmax())


def _folded_table(table: State, branches: Array, main: int) -> State:
    """One entity's arrays, with the row that an event in the branch `main` would have read for each key."""
    filed_under = table["activity.keys"]
    if not len(filed_under):
        return table
    times = table["activity.stamps"][:, 0]
    salts = _SALT * np.arange(_BRANCHES, dtype=np.uint64)
    keys = np.unique(filed_under[:, None] - salts)  # all that may have a row
    rows = _rows_of(keys[:, None] + salts, filed_under)  # [keys, branches]
    has_row = rows != _NO_ROW
    is_in_branch = has_row & (branches["start"] <= times[rows]) & (times[rows] <= branches["end"])
    is_in_branch &= branches["weight"] > 0

    # A false key beside the true one has fewer of its rows, or has them outside their branches.
    is_telling = has_row & ~_is_just_before_fork(times, branches)[rows]
    is_borne_out = is_telling.any(axis=1) & is_in_branch.all(axis=1, where=is_telling)
    fit = 2 * has_row.sum(axis=1) + is_borne_out
    best_fit = np.zeros(len(times), np.int64)
    np.maximum.at(best_fit, rows[has_row], np.broadcast_to(fit[:, None], rows.shape)[has_row])
    may_be_true = ((best_fit[rows] == fit[:, None]) | ~has_row).all(axis=1)

    is_readable = has_row & (times[rows] <= branches["end"][main])
    forked_later = has_row & (times[rows] <= branches["forked_at"][main])  # if `main` came of a jump back
    is_readable = np.where(is_readable.any(axis=1, keepdims=True), is_readable, forked_later)
    latest_branch = np.where(is_readable, times[rows], NO_TIME).argmax(axis=1)
    chosen_branch = np.where(is_in_branch[:, main], main, latest_branch)
    kept = np.flatnonzero(may_be_true & is_readable.any(axis=1))
    chosen_rows = rows[kept, chosen_branch[kept]]

    # An entity that keeps no labels has no rows of outcomes.
    arrays = {name: array[chosen_rows] for name, array in table.items() if name != "activity.fill" and len(array)}
    return table | arrays | {"activity.keys": keys[kept], "activity.fill": np.array([len(kept), 0], np.int64)}


def _rows_of(wanted: Array, filed_under: Array) -> Array:
    """The place of each of `wanted` in `filed_under`, or _NO_ROW."""
    order = filed_under.argsort()
    places = filed_under[order].searchsorted(wanted).clip(max=len(order) - 1)
    return np.where(filed_under[order[places]] == wanted, order[places], _NO_ROW)


def _is_just_before_fork(times: Array, branches: Array) -> Array:
    """bool [rows]. The first events of a branch got the stream's time, so such a time does not tell a row's branch."""
    distinct = np.unique(times)
    last_times = [distinct[distinct <= forked_at][-WINDOW:] for forked_at in branches["forked_at"]]
    return np.isin(times, np.concatenate(last_times))
