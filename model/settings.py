"""Settings of the model. Each field is also a flag, a `DEEPGBM_*` variable and a TOML key."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from .errors import DeepGBMError
from .given import Given

OptimizerName = Literal["adamw", "sgd"]
ScheduleName = Literal["constant", "inverse-time"]
ONE_ON_EACH_LINE = "in a variable, its values are on a line each, since they may hold commas"
PartName = Annotated[str, "a switch of a part"]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate `values`, naming the first bad one as a flag."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            flag = "".join(f"--{name}: ".replace("_", "-") for name in first["loc"][:1])
            if first["type"] == "missing":
                raise DeepGBMError(f"{flag.removesuffix(': ')} is required") from None
            raise DeepGBMError(flag + first["msg"].removeprefix("Value error, ")) from None

    @classmethod
    def among(cls, values: dict[str, Any]) -> Self:
        """Validate this class's settings among `values`, which also hold those of other classes."""
        return cls.parse(cls.values_among(values))

    @staticmethod
    def refuse_unknown(values: dict[str, Any], *classes: "type[Settings]") -> None:
        if unknown := set(values).difference(*(settings.model_fields for settings in classes)):
            raise DeepGBMError(f"there is no setting {min(unknown)!r}")

    @classmethod
    def values_among(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The entries of `values` that are fields of this class."""
        return {name: value for name, value in values.items() if name in cls.model_fields}


class OnlineSettings(Settings):
    """Online learning"""

    online_batch_size: Annotated[int, Field(ge=1, le=65_536)] = 256
    """Labelled events per mini-batch; 1 is stochastic descent."""
    online_optimizer: OptimizerName = "adamw"
    """Optimiser of the online updates."""
    online_learning_rate: Annotated[float, Field(gt=0)] = 0.002
    """The online rate, or a1 of its inverse-time schedule."""
    online_schedule: ScheduleName = "constant"
    """inverse-time is a1 / (step * a2 + a3)."""
    online_schedule_a2: Annotated[float, Field(ge=0)] = 0.001
    """a2 of the online schedule."""
    online_schedule_a3: Annotated[float, Field(gt=0)] = 1.0
    """a3 of the online schedule."""
    replay: Annotated[int, Field(ge=0, le=1000)] = 4
    """Most old rows that the network is trained on for each new one, while no event waits; 0 is none."""
    correction: bool = True
    """Correct each prediction by the very latest labels, without waiting for their mini-batch."""
    negative_rate: Annotated[float, Field(ge=0.001, le=1)] = 1.0
    """The share of a binary task's negatives that is learned. The probabilities stay true."""
    refit_every: Annotated[int, Field(ge=0)] = 65_536
    """Most events between two refits of the teacher; 0 never refits. --thrift may stretch only the default."""
    thrift: bool = True
    """Disable the parts that add nothing, and space out the refits that gain nothing."""
    guard: bool = True
    """Roll back when the model turns clearly worse than its last good state."""
    guard_patience: PositiveInt = 10_000
    """Labelled events, or 2 s of the stream's time for each, after which a sudden change is taken to be real."""

    def check_task(self, task: str) -> None:
        if self.negative_rate < 1 and task != "binary":
            raise DeepGBMError(f"--negative-rate is for a binary task, and this one is {task}")


class ModelSettings(OnlineSettings):
    """Model and training"""

    preset: Literal["default", "fast", "paper"] = "default"
    """A set of defaults: fast is the least model, and paper the published one. Other settings override it."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds every random choice."""
    validation_share: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The latest share of the rows, which stops the teacher early and scores both models."""

    without: tuple[PartName, ...] = ()
    """Parts to leave out of the predictions: gbdt2nn, catnn, factors, teacher, linear, interactions."""

    half_lives: tuple[PositiveInt, ...] = (4096, 512)
    """Half-lives, in events, of the recent label statistics."""
    settle_after: Annotated[int, Field(ge=0)] = 256
    """Sightings after which a category's long-run mean and frequency stop moving; 0 is never."""
    min_sightings: PositiveInt = 3
    """Sightings by which an id earns its own embedding."""
    max_ids: Annotated[int, Field(ge=0)] = 200_000
    """The cap on ids over all columns, beyond which the idlest are evicted; 0 is none."""
    token_megabytes: Annotated[int, Field(ge=1, le=4096)] = 16
    """The size of the table of weights for all texts and lists. Once it is full, rare and idle words give way."""

    paired_columns: Annotated[int, Field(ge=0, le=32)] = 8
    """The most important columns, whose pairs of values have weights in the linear part."""

    memory: bool = True
    """With --time, remember the past of keys that are chosen from the data. --entity names them instead."""
    max_keys: Annotated[int, Field(ge=1, le=1_000_000_000)] = 1_000_000
    """Most values that are remembered of each key, beyond which the least active make way."""

    trees: PositiveInt = 100
    """Most boosting rounds of the teacher."""
    leaves: Annotated[int, Field(ge=2, le=4096)] = 31
    """Most leaves of a tree."""
    teacher_learning_rate: Annotated[float, Field(gt=0)] = 0.1
    """LightGBM's shrinkage."""
    refit_rows: Annotated[int, Field(ge=20, le=10_000_000)] = 32_768
    """Events that a version keeps for refits and replay: half the latest, half a sample of older ones."""
    refit_trees: PositiveInt = 100
    """Boosting rounds of a refit. It takes fewer and longer steps while the model is young, or refits gain nothing."""
    refit_learning_rate: Annotated[float, Field(gt=0)] = 0.12
    """LightGBM's shrinkage in a refit."""
    groups: PositiveInt = 4
    """Tree groups, each distilled into one network; at least one per class."""
    group_features: PositiveInt = 24
    """Features that a group's network sees: its most important by gain."""
    group_layers: tuple[PositiveInt, ...] = (32, 32)
    """Hidden layers of a group's network."""
    leaf_embedding_size: PositiveInt = 8
    """Length of a group's leaf embedding."""
    input_pieces: Annotated[int, Field(ge=0, le=64)] = 6
    """Pieces of GBDT2NN's piecewise-linear input encoding; 0 standardises instead."""

    embedding_size: PositiveInt = 4
    """Length of CatNN's embeddings."""
    deep_layers: tuple[PositiveInt, ...] = (128,)
    """Hidden layers of CatNN's Deep part."""
    deep_features: bool = True
    """Let the Deep part read the numbers, label statistics and entity features beside the embeddings."""
    buckets: Annotated[int, Field(ge=2, le=1024)] = 16
    """Quantile buckets by which a number enters CatNN."""

    batch_size: Annotated[int, Field(ge=0)] = 256
    """Rows per offline update: 1 is stochastic descent, n is mini-batch, 0 is the whole table."""
    shuffle: bool = True
    """Shuffle the rows for every offline pass."""
    optimizer: OptimizerName = "adamw"
    """Optimiser of joint training."""
    learning_rate: Annotated[float, Field(gt=0)] = 0.001
    """The rate of joint training, or a1 of its inverse-time schedule."""
    schedule: ScheduleName = "constant"
    """inverse-time is a1 / (step * a2 + a3)."""
    schedule_a2: Annotated[float, Field(ge=0)] = 0.001
    """a2 of the offline schedule."""
    schedule_a3: Annotated[float, Field(gt=0)] = 1.0
    """a3 of the offline schedule."""
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.001
    """AdamW's decay of the dense weights."""
    distill_steps: PositiveInt = 2000
    """Most updates that fit GBDT2NN to the leaf embeddings."""
    epochs: Annotated[int, Field(ge=0)] = 1
    """Passes of joint training. More than one overfits rare ids."""
    alpha: Annotated[float, Field(ge=0)] = 1.0
    """Weight of the task loss in joint training."""
    beta: Annotated[float, Field(ge=0)] = 1.0
    """First weight of the embedding losses in joint training."""
    beta_decay: Annotated[float, Field(ge=0, le=1)] = 0.5
    """What is left of beta after each pass."""

    @property
    def replay_buffer_rows(self) -> int:
        return 0 if "teacher" in self.without and not self.replays else self.refit_rows

    @property
    def replays(self) -> bool:
        """Whether there is a network, and it is to be trained on old rows too."""
        return self.replay > 0 and not {"gbdt2nn", "catnn"} <= set(self.without)

    def refuse_unused(self, given: Given) -> None:
        """Refuse what `given` says of a part or a method that these settings leave out."""
        for parts, names in _SETTINGS_OF_PARTS.items():
            if set(parts) <= set(self.without):
                reason = f"is for {' or '.join(parts)}, which this model's --preset or --without leaves out"
                given.refuse_flags(names, f"{reason}; leave it out too")
        if self.refit_every and "teacher" in self.without:
            given.refuse_flags(["refit_every"], "is for the teacher, which this model lacks; leave it out")
        if self.replay and not self.replays:
            given.refuse_flags(["replay"], "is for the network, which this model lacks; leave it out")
        if self.schedule == "constant":
            given.refuse_flags(["schedule_a2", "schedule_a3"], "needs --schedule inverse-time")
        if self.online_schedule == "constant":
            given.refuse_flags(["online_schedule_a2", "online_schedule_a3"], "needs --online-schedule inverse-time")
        if "adamw" not in (self.optimizer, self.online_optimizer):
            given.refuse_flags(["weight_decay"], "needs --optimizer adamw or --online-optimizer adamw")
        if not self.guard:
            given.refuse_flags(["guard_patience"], "needs --guard")

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"fast": FAST, "paper": PAPER}.get(str(values.get("preset")), {}) | values


# What has no effect once all of these parts are left out. A mere limit, such as distill_steps, is still kept to.
_SETTINGS_OF_PARTS = {
    ("gbdt2nn",): (
        *("groups", "group_features", "group_layers", "leaf_embedding_size", "input_pieces"),
        *("beta", "beta_decay"),
    ),
    ("catnn",): ("deep_layers", "deep_features"),
    ("gbdt2nn", "catnn"): (
        *("embedding_size", "batch_size", "shuffle", "epochs", "alpha", "weight_decay"),
        *("optimizer", "learning_rate", "schedule", "online_optimizer", "online_learning_rate", "online_schedule"),
    ),
    ("teacher",): ("refit_learning_rate",),
    ("linear",): ("paired_columns",),
}
FAST: dict[str, Any] = {
    "without": ("gbdt2nn", "catnn", "factors", "teacher"),
    "half_lives": (),
    "paired_columns": 3,
    "trees": 30,
    "refit_every": 0,
}
PAPER: dict[str, Any] = {
    "without": ("teacher", "linear"),
    "half_lives": (),
    "settle_after": 0,
    "min_sightings": 1,
    "max_ids": 0,
    "memory": False,
    "refit_every": 0,
    "thrift": False,
    "guard": False,
    "correction": False,
    "leaves": 64,
    "groups": 5,
    "group_features": 128,
    "group_layers": (100, 100, 100, 50),
    "leaf_embedding_size": 20,
    "input_pieces": 0,
    "deep_layers": (32, 32),
    "deep_features": False,
    "online_learning_rate": 0.001,
    "replay": 0,
}
