"""The work behind a prediction, which learning the same rows needs too unless the model has changed meanwhile.

A batch that is cut or joined only notes which rows of which passes it has. They are gathered if it is learned in time.

A revision is a token that the model replaces at each change, so a pass holds only while it has the model's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .data.schema import Rows
from .parts.part import Encoded, Part


class ForwardPass(NamedTuple):
    revision: object  # the model's, which every update replaces; None if the work is of no use for learning
    encoded: Encoded
    work: dict[Part[Any], Any]  # each part's, but for the disabled ones


class PassRows(NamedTuple):
    """A batch's rows among one or more forward passes of the same revision."""

    passes: tuple[ForwardPass, ...]
    places: Array | None = None  # among the rows of all passes, in turn. None is all of them

    @property
    def revision(self) -> object:
        return self.passes[0].revision

    @property
    def whole(self) -> ForwardPass | None:
        """The pass, if the batch is as it was predicted."""
        return self.passes[0] if len(self.passes) == 1 and self.places is None else None

    def cut(self, index: slice | Array) -> "PassRows":
        """The same passes, for only the batch's rows at `index`."""
        return PassRows(self.passes, self._all_places()[index])

    @staticmethod
    def join(pieces: Sequence["PassRows | None"]) -> "PassRows | None":
        """The passes of batches that are joined. None unless every piece has its own, and all are of one revision."""
        present = [piece for piece in pieces if piece is not None]
        passes = tuple(forward for piece in present for forward in piece.passes)
        if len(present) < len(pieces) or any(forward.revision is not passes[0].revision for forward in passes):
            return None
        if all(piece.places is None for piece in present):
            return PassRows(passes)
        places = []
        rows_before = 0
        for piece in present:
            places.append(rows_before + piece._all_places())
            rows_before += piece._rows_of_passes()
        return PassRows(passes, np.concatenate(places))

    def gathered(self, rows: Rows) -> ForwardPass:
        """One pass for the batch, whose rows are `rows`."""
        if whole := self.whole:
            return whole
        places = self._all_places()

        def gather(arrays: Sequence[Array], row_axis: int = 0) -> Array:
            joined = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, row_axis)
            return joined.take(places, row_axis)

        first = self.passes[0]
        inputs = [forward.encoded for forward in self.passes]
        encoded = Encoded(
            rows=rows,
            dense=gather([encoded.dense for encoded in inputs]),
            slots=gather([encoded.slots for encoded in inputs]),
            keys=gather([encoded.keys for encoded in inputs]),
            clock=first.encoded.clock,
        )
        work = {}
        for part in first.work:
            work[part] = part.gathered(encoded, [forward.work[part] for forward in self.passes], gather)
        return ForwardPass(first.revision, encoded, work)

    def _rows_of_passes(self) -> int:
        return sum(len(forward.encoded.dense) for forward in self.passes)

    def _all_places(self) -> Array:
        """The place of each of the batch's rows, among the rows of all passes in turn."""
        return np.arange(self._rows_of_passes()) if self.places is None else self.places
