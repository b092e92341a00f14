"""A challenger is a second model that learns from the same topics as the champion, the model in place.

This says whether it can take the champion's place, and how the two have done on the events that both have settled.
"""

import numpy as np
from msgspec.structs import replace

from ..learner.labels.carry_over import can_carry_labels, carried_labels
from ..learner.monitoring.comparison import Comparison, compare
from ..learner.monitoring.shadow_sample import SettledEvents, ShadowSample
from ..learner.safety.guard import Guard
from ..model.arrays import section, without
from ..model.axes import places_of
from ..model.data.schema import Schema
from ..model.errors import DeepGBMError
from ..model.losses import shared_loss
from ..store.version import Progress, Version


def check_same_job(champion: Schema, challenger: Schema) -> None:
    """Raise unless the challenger predicts the same thing, and can join the same labels and answer the same callers."""
    if champion.present_name(challenger.label) != champion.label:
        raise DeepGBMError(f"the challenger's label is {challenger.label!r}, and the other model's {champion.label!r}")
    if challenger.task != champion.task:
        raise DeepGBMError(f"the challenger's task is {challenger.task}, and the other model's {champion.task}")
    other_positive_class = champion.task == "binary" and challenger.classes != champion.classes
    if other_positive_class or not can_carry_labels(champion, challenger):
        raise DeepGBMError(
            f"the challenger's classes are {list(challenger.classes)}, and the other model's {list(champion.classes)}"
        )
    if champion.id and champion.present_name(challenger.id or "") != champion.id:
        raise DeepGBMError(f"the challenger lacks the other model's id column; bootstrap it with --id {champion.id}")
    if champion.candidates and not challenger.candidates:
        raise DeepGBMError("the challenger cannot choose, as the other model does; bootstrap it with --candidate")


def compare_in_shadow(champion: Version, challenger: Version) -> Comparison | None:
    """The challenger against the champion, by what each predicted before the labels. None if they share too few."""
    saved = [section(version.arrays, ShadowSample.name) for version in (champion, challenger)]
    if not (all(saved) and _shared_topics(champion.header.progress, challenger.header.progress)):
        return None
    theirs, ours = (SettledEvents(**state) for state in saved)
    _, their_places, our_places = np.intersect1d(theirs.keys, ours.keys, return_indices=True)
    in_time_order = our_places.argsort()
    theirs = theirs[their_places[in_time_order]]
    ours = ours[our_places[in_time_order]]

    old = champion.header.origin.schema
    new = challenger.header.origin.schema
    their_predictions = theirs.predictions.astype(float)
    if old.task == "multiclass":
        their_predictions = np.zeros(ours.predictions.shape)
        their_predictions[:, places_of(old.classes, new.classes)] = theirs.predictions
    same_label = carried_labels(theirs.labels, old, new) == ours.labels  # another wait may have given another
    labels = np.where(same_label, ours.labels.astype(float), np.nan)
    weights = theirs.weights.astype(float)
    return compare(shared_loss(old, new), ours.predictions.astype(float), their_predictions, labels, weights)


def records_ahead(one: Progress, other: Progress) -> int:
    """How many records of their shared topics `one` has read, and `other` has not."""
    count = 0
    for topic in _shared_topics(one, other):
        for partition, offset in one.offsets[topic].items():
            count += max(0, offset - other.offsets[topic].get(partition, 0))
    return count


def _shared_topics(one: Progress, other: Progress) -> list[str]:
    """The topics that both have read. One that was made anew in between has only its name in common."""
    shared = []
    for topic in one.offsets.keys() & other.offsets.keys():
        known_ids = {progress.topic_ids[topic] for progress in (one, other) if topic in progress.topic_ids}
        if len(known_ids) < 2:
            shared.append(topic)
    return shared


def as_newcomer(challenger: Version) -> Version:
    """What a request brings of the challenger: its model and its stages, which arrive as a new bootstrap's do."""
    arrays = without(challenger.arrays, "pending", Guard.name, ShadowSample.name)
    return Version(replace(challenger.header, reason="bootstrap"), arrays)
