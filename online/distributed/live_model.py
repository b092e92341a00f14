"""Gives a joiner the trainer's models. The trainer's reports say when there is a new delta, so nothing is polled."""

from ...model.arrays import section
from ...model.carrying import carried_model
from ...model.data.schema import Schema
from ...model.errors import DamagedVersionError
from ...model.model import Model
from ...store.deltas import with_deltas
from ...store.directory import Loaded, VersionStore
from ...store.models import model_of

_SECTION = "model"  # of a version's arrays. A joiner keeps the entities and the related sources itself


class LiveModel:
    def __init__(self, store: VersionStore) -> None:
        self._store = store
        self._state: Loaded | None = None

    def follows(self, writer: str) -> bool:
        return self._state is not None and self._state.writer == writer

    def is_at(self, writer: str, step: int) -> bool:
        return self._state is not None and self.follows(writer) and self._state.step >= step

    def at(self, writer: str, step: int) -> Model | None:
        """The model at that step of the trainer's deltas. None if no version of that `writer` is the latest."""
        start = self._state if self.follows(writer) else self._latest_version()
        if start is None or start.writer != writer:
            return None
        try:
            self._state, _ = with_deltas(self._store, start, step, f"{_SECTION}.")
        except DamagedVersionError:
            self._state = None  # a delta has been pruned, so the next call starts from a later version
            raise
        version = self._state.version
        return Model.restore(version.header.model, section(version.arrays, _SECTION))

    def _latest_version(self) -> Loaded:
        """Its model, at the step from which the deltas lead on."""
        number = self._store.numbers()[-1]
        loaded = self._store.read_model(number)
        return Loaded(loaded.version, loaded.writer, self._store.manifest(number).contents.deltas_from or 0)

    def of_version(self, number: int, schema: Schema) -> Model:
        """The model of a version as scorers would use it, with the columns of `schema`."""
        model = model_of(self._store.read_model(number).version)
        return (model if model.schema == schema else carried_model(model, schema)).for_serving()
