"""The remembered values of a key, in order, under names that a person can read."""

from typing import NamedTuple

from ...data.schema import Entity, Schema

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


class ValueName(NamedTuple):
    subject: str  # values that tell the same story share it, so it is what importance shows
    detail: str
    number: str | None = None  # the numeric column that it tells of

    def __str__(self) -> str:
        return f"{self.subject} ({self.detail})"


def span_name(seconds: int) -> str:
    return next(f"{seconds // size}{unit}" for unit, size in _UNITS.items() if not seconds % size)


def label_half_lives(schema: Schema, key: Entity) -> tuple[int, ...]:
    """Many classes get one span, as each needs a mean of its own."""
    if len(key.columns) > 1 and not key.label_means:
        return ()
    return key.half_lives[1:2] if schema.task == "multiclass" else key.half_lives


def output_names(schema: Schema) -> tuple[str, ...]:
    return tuple(f"share of {name}" for name in schema.classes) if schema.task == "multiclass" else ("mean",)


def value_names(schema: Schema, key: Entity) -> list[ValueName]:
    short, middle, long = spans = [span_name(seconds) for seconds in key.half_lives]
    names = [ValueName(f"{key.name}: time since its last event", "seconds")]
    names += [ValueName(f"{key.name}: number of recent events", span) for span in spans]
    for number in key.numbers:
        own, recent = (f"{key.name}: {which}{number} against its usual" for which in ("", "recent "))
        names += [ValueName(own, span, number) for span in (middle, long)]
        names += [ValueName(recent, f"{span} / {long}", number) for span in (short, middle)]
    if half_lives := label_half_lives(schema, key):
        details = ["the latest", "seconds since the latest", "seconds for which it has been the same"]
        details += [f"{output}, {span_name(seconds)}" for seconds in half_lives for output in output_names(schema)]
        names += [ValueName(f"{key.name}: earlier {schema.label} values", detail) for detail in details]
    return names
