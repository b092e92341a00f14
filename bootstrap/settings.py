"""How a table is read, and what its columns are for. Each field is a flag, and its docstring is the flag's help."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ..model.data.derivations import checked_declarations
from ..model.data.schema import TaskName
from ..model.errors import DeepGBMError
from ..model.settings import ONE_ON_EACH_LINE, Settings


class TableSettings(Settings):
    """Reading a table"""

    separator: str | None = None
    """One character, or `tab`. By default a comma, and a tab in a .tsv file."""
    decimal_comma: bool = False
    """Numbers are written 1,5 for 1.5."""
    skip_rows: Annotated[int, Field(ge=0)] = 0
    """Lines above the header, such as a title."""
    amounts: bool = False
    """Numbers may have thousands separators, a currency or a percent sign, as $1,234.50 has."""
    missing: tuple[Annotated[str, "a word"], ...] | None = None
    """The only words that stand for no value in a column of names, such as NULL,-. An empty one keeps every word."""
    memory_rows: Annotated[int, Field(ge=1000)] = 1_000_000
    """Most rows held in memory. A longer table is streamed, and the first trees train on this many."""

    OF_DELIMITED_FILES: ClassVar = ("separator", "decimal_comma", "skip_rows")

    @field_validator("missing", mode="before")
    @classmethod
    def _words(cls, words: Any) -> Any:
        """Take a list of words, or one text with commas. They are kept in lower case, and none may be a number."""
        if isinstance(words, str):
            words = words.split(",")
        if not isinstance(words, list | tuple):
            return words  # pydantic names its type
        if any(re.fullmatch(r"[-+]?[\d.]*\d[\d.]*", str(word).strip()) for word in words):
            raise ValueError("give words; a number always is that number")
        return tuple(str(word).strip().lower() for word in words)

    @field_validator("separator")
    @classmethod
    def _one_byte(cls, separator: str | None) -> str | None:
        if separator in ("tab", r"\t"):
            return "\t"
        if separator is not None and (len(separator) != 1 or not separator.isascii()):
            raise ValueError("give one ASCII character, or `tab`")
        return separator


def _named(given: Any) -> Any:
    """Pairs of a source's name and what is given for it, from a dictionary or from texts such as NAME=TABLE."""
    if isinstance(given, str):
        given = [given]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list | tuple) and all(isinstance(text, str) for text in given):
        pairs = [text.partition("=")[::2] for text in given]
    else:
        raise ValueError('give a dictionary by name, such as {"clicks": ...}')
    names = [name for name, _ in pairs]
    for name, value in pairs:
        if not re.fullmatch(r"[\w-]+", str(name)) or value is None or (isinstance(value, str) and not value):
            raise ValueError(f"give NAME=..., with a NAME of letters, digits, _ and -, and not {str(name)!r}")
        if names.count(name) > 1:
            raise ValueError(f"the name {name!r} is given twice")
    return tuple(pairs)


class RelatedTables(Settings):
    """Related tables"""

    related: Annotated[tuple[tuple[str, Any], ...], BeforeValidator(_named), ONE_ON_EACH_LINE] = ()
    """NAME=TABLE: another table that tells about the events' keys, such as clicks or customers. Repeatable."""


class RelatedSettings(RelatedTables):
    """Related tables"""

    related_key: Annotated[tuple[tuple[str, Any], ...], BeforeValidator(_named), ONE_ON_EACH_LINE] = ()
    """NAME=COLUMN,COLUMN: its keys, where shared names do not give them. THEIRS:OURS if they differ. Repeatable."""

    @model_validator(mode="after")
    def _keys_have_tables(self) -> Self:
        if unknown := dict(self.related_key).keys() - dict(self.related).keys():
            raise ValueError(f"--related-key names {min(unknown)!r}, which no --related gives")
        return self

    def keys_of(self, name: str) -> list[str]:
        """The parts of that table's --related-key. In Python they may be a list, or a dictionary of ours by theirs."""
        given = dict(self.related_key).get(name, [])
        if isinstance(given, Mapping):
            return [f"{theirs}:{ours}" for theirs, ours in given.items()]
        return [str(part) for part in given] if isinstance(given, list | tuple) else str(given).split(",")


class DeviceSettings(Settings):
    """Hardware"""

    device: str = "cpu"
    """Where the networks are trained, such as cuda. The version loads on any machine."""


class ColumnSettings(Settings):
    """Columns"""

    label: str
    """The column to predict."""
    task: TaskName | None = None
    """By default inferred from the labels."""
    loss: str | None = None
    """squared, poisson for counts, or tweedie for amounts that are often 0. By default inferred from the labels."""
    exposure: str | None = None
    """The column with the time or size that a count was observed over. The prediction is in proportion to it."""
    monotone: tuple[str, ...] = ()
    """COLUMN=up or COLUMN=down: as this number rises, the prediction never falls, or never rises. Repeatable."""
    candidate: tuple[str, ...] = ()
    """A column that differs among one request's candidates, such as the product. For /choose. Repeatable."""
    position: str | None = None
    """The column with the slot that a candidate was shown in, from 1. It may be constant."""
    positive: str | None = None
    """The class whose probability is predicted, if binary labels are not 0/1, true/false or yes/no."""
    id: str | None = None
    """The column that names an event in its prediction. Not a feature."""
    time: str | None = None
    """Sort by this column, add its hour and weekday as features, and remember the past of each key."""
    time_format: str | None = None
    """A strptime format, `seconds`, `days` or `excel`, if the times are neither ISO 8601 nor Unix times."""
    label_time: str | None = None
    """The column that says when a row's label became known. The model then learns what it will know live."""
    event_time: str | None = None
    """The column that says when a row happened, if --label-time is given without --time."""
    entity: tuple[str, ...] = ()
    """A key whose past is remembered, such as a customer, or a pair as A+B. Needs --time. Repeatable."""
    weight: str | None = None
    """The column that says how much a row counts, in learning and in scores. Missing is 1."""
    baseline_column: str | None = None
    """The column with your present model's predictions. They are scored, and are not a feature."""
    init_score: str | None = None
    """The column with another model's prediction, in the label's unit, to build on. An event may lack it."""
    derive: Annotated[tuple[str, ...], BeforeValidator(checked_declarations), ONE_ON_EACH_LINE] = ()
    """NAME=SQL: a computed column. The model saves it, and computes it for every event and table. Repeatable."""
    ignore: tuple[str, ...] = ()
    """A column that is not a feature. Repeatable."""
    categorical: tuple[str, ...] = ()
    """A column whose values are names, even if they look like numbers. Repeatable."""
    numeric: tuple[str, ...] = ()
    """A column whose values are numbers, even if they look like ids. Repeatable."""
    text: tuple[str, ...] = ()
    """A column of free text, whose words are features. By default recognised from the data. Repeatable."""
    list: tuple[str, ...] = ()
    """A column of lists, also written ["a", "b"] or a|b. By default recognised from the data. Repeatable."""
    vector: tuple[str, ...] = ()
    """A column of embeddings, or other numbers in lists of one length. A related one is NAME.COLUMN. Repeatable."""
    recognise_text: bool = True
    """Find texts, lists and vectors in the data. Off with --preset paper, since the paper reads none of them."""
    max_tokens: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The words of a text, or items of a list, that are read. By default 32 to 512, as the table needs."""

    @property
    def clock(self) -> tuple[str, str] | None:
        """The column that orders the rows, and its flag."""
        if self.label_time and not (self.event_time or self.time):
            raise DeepGBMError("--label-time needs --time or --event-time, to say when each row happened")
        if self.event_time:
            return self.event_time, "--event-time"
        return (self.time, "--time") if self.time else None

    @property
    def directions(self) -> dict[str, int]:
        """Of the monotone columns: 1 for up, and -1 for down."""
        directions: dict[str, int] = {}
        for text in self.monotone:
            name, _, word = text.rpartition("=")
            direction = {"up": 1, "down": -1}.get(word.strip().lower())
            if not (name and direction):
                raise DeepGBMError(f"--monotone takes COLUMN=up or COLUMN=down, and not {text!r}")
            if directions.setdefault(name, direction) != direction:
                raise DeepGBMError(f"--monotone gives the column {name!r} both up and down")
        return directions

    @property
    def names(self) -> tuple[str, ...]:
        """Every column that is named."""
        single = self.label, self.id, self.time, self.label_time, self.event_time, self.weight, self.baseline_column
        return (
            *filter(None, (*single, self.init_score, self.exposure, self.position)),
            *self.candidate,
            *self.directions,
            *self.entity,
            *self.ignore,
            *self.categorical,
            *self.numeric,
            *self.text,
            *self.list,
            *self.vector,
        )

    @field_validator(
        "ignore", "categorical", "numeric", "text", "list", "vector", "entity", "monotone", "candidate", mode="before"
    )
    @classmethod
    def _one_or_many(cls, names: object) -> object:
        """Where a list is expected, also take one text, or a dictionary such as {"price": "up"}."""
        if isinstance(names, dict):
            return tuple(f"{name}={value}" for name, value in names.items())
        return (names,) if isinstance(names, str) else names

    @classmethod
    def among(cls, values: dict[str, Any]) -> Self:
        """These settings among `values`. With the paper's preset, texts are by default not recognised."""
        return super().among({"recognise_text": values.get("preset") != "paper"} | values)
