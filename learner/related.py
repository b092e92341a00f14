"""The feature operator for related sources: it adds to each event what other tables and topics say of its keys.

A learner, the process that learns, keeps the sources' state. A scorer only predicts. It reads a source from the
learner's copy, which lags, until it is given rows of that source. From then on it keeps a copy of its own.

Related rows are facts, like events, so no rollback takes them back.
"""

from typing import TYPE_CHECKING, Self

from ..model.arrays import Array, State, nest, section
from ..model.changes import Touched
from ..model.data.column_change import as_first_named
from ..model.data.schema import Rows, Schema
from ..model.erasure import Erasure
from ..model.features.layout import Layout
from ..store.version import Header, Version
from .feature_operator import FeatureOperator
from .stage import Context, Role

if TYPE_CHECKING:  # a model without related sources loads none of their code
    from ..model.features.related.related_features import RelatedFeatures
    from ..model.features.related.source import SourceState

# Of one source, that no event has passed yet. More would keep longer runs of one time apart from an event of that time,
# and make each version larger.
MOST_QUEUED_ROWS = 2**16


class Related(FeatureOperator["RelatedFeatures"]):
    name = "related"

    def __init__(self, context: Context, features: "RelatedFeatures") -> None:
        super().__init__(context, features)
        self._own: dict[str, SourceState] = {}  # a scorer's copies
        self._mixed: tuple[RelatedFeatures, RelatedFeatures] | None = None  # the learner's, and those with `_own`

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The bootstrap gives its rows their related features itself."""
        return None if context.role is Role.BOOTSTRAP_REST else super().start(context, state)

    @classmethod
    def restore(cls, schema: Schema, state: State) -> "RelatedFeatures | None":
        if not schema.related:
            return None
        from ..model.features.related.related_features import RelatedFeatures

        return RelatedFeatures.restore(schema, state)

    @property
    def current(self) -> "RelatedFeatures":
        """The features that events get now: in a scorer, with its own copies in place of the learner's."""
        if not self._own:
            return self.features
        if self._mixed is None or self._mixed[0] is not self.features:
            self._mixed = self.features, self.features.with_sources(self._own)
        return self._mixed[1]

    @property
    def _writable(self) -> list[str]:
        """The names of the sources that this process may change."""
        return list(self.features.sources if self.context.role.learns else self._own)

    def writable(self, name: str) -> "SourceState":
        """The state of a source, to be changed. A scorer makes its own copy of the learner's the first time."""
        if name not in self._writable:
            self.use(name, self.features.sources[name].copy())
        return self.current.sources[name]

    def use(self, name: str, state: "SourceState") -> None:
        """Go on with another state of a source."""
        if self.context.role.learns:
            self.features = self.features.with_sources({name: state})
        else:
            self._own[name] = state
            self._mixed = None

    def drop_own(self) -> None:
        """Have a scorer read every source from the learner's copy again."""
        self._own = {}
        self._mixed = None

    def take(self, name: str, rows: Rows, known: Array, deleted: Array | None = None) -> None:
        """Queue a topic's rows for the events that are known later. Of too long a queue, the oldest count at once."""
        self.writable(name).add(rows, known, deleted)
        self.current.shorten_queues(MOST_QUEUED_ROWS, [name])

    def advance(self, known: float) -> None:
        """Count the queued rows from before that time, in seconds, since no earlier event is expected."""
        self.current.advance(known, self._writable)

    def warm_up(self) -> None:
        self.features.warm_up()

    def look_up(self, rows: Rows, *, in_turn: bool) -> Rows:
        return self.current.look_up(rows)

    def count(self, rows: Rows) -> Rows:
        return self.features.observe(rows)

    def count_apart(self, rows: Rows) -> Rows:
        return self.current.observe(rows, counting=self._own)

    def state(self) -> State:
        return self.features.state()

    def touched(self) -> dict[str, Touched]:
        return self.features.touched()

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """After a rollback or a new bootstrap, each source goes on as it is running, or comes with the model."""
        schema = source.header.origin.schema
        running = sources_that_go_on(current.header, source.header)
        states = {}
        for name in (related.name for related in schema.related):
            version = current if name in running else source
            states[name] = section(version.arrays, f"{cls.name}.{name}")
        return nest(**states)

    @classmethod
    def state_without(cls, version: Version, erasure: Erasure) -> State:
        features = cls.restore(version.header.origin.schema, section(version.arrays, cls.name))
        sources = features.sources if features else {}
        return nest(**{name: source.state_without(erasure) for name, source in sources.items()})

    @classmethod
    def state_with_columns(cls, state: State, old: Layout, new: Layout) -> State:
        """The sources that stay keep their state, and a new one starts without rows."""
        kept = sources_in_common(old.blueprint.schema, new.blueprint.schema)
        features = cls.restore(new.blueprint.schema, nest(**{name: section(state, name) for name in kept}))
        return features.state() if features else {}


def sources_in_common(old: Schema, new: Schema) -> list[str]:
    """The names of the related sources that both declare alike, so that one's state serves the other."""
    earlier = as_first_named(old).related
    return [source.name for source in as_first_named(new).related if source in earlier]


def sources_that_go_on(current: Header, source: Header) -> list[str]:
    """The sources that keep their running state when `current` takes the model of `source`.

    They are those that both declare alike. But a new model brings its own copy of a table that has neither times nor a
    topic, since nothing else would ever bring that up to date.
    """
    in_common = sources_in_common(current.origin.schema, source.origin.schema)
    if current.reason == "rollback":
        return in_common
    without_times = {related.name for related in source.origin.schema.related if related.is_static}
    return [name for name in in_common if name not in without_times or name in current.progress.related]
