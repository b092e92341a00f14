"""Gives the stacker the scores of the texts and lists, which their encoder has learned."""

from ..arrays import Array, State
from ..blueprint import Blueprint
from ..changes import NO_COLUMNS, Coarse
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..features.tokens import Tokens
from .part import Encoded, Part


class TokenScores(Part[None]):
    """The weights are the encoder's, which must learn them before the trees are fitted."""

    name, switches, score_names = "tokens", ("linear",), ("texts and lists", "columns beside them")
    first_share = 9  # it alone sees the words, and it sees the other columns too

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._encoder, self._features = layout.locate(Tokens)

    @classmethod
    def used_by(cls, blueprint: Blueprint) -> bool:
        return bool(blueprint.schema.token_columns) and super().used_by(blueprint)

    def coarse(self) -> Coarse:
        return {f"layout.{Tokens.kind}.filter.table": NO_COLUMNS}

    def prepare(self, encoded: Encoded) -> None:
        pass

    def scores(self, encoded: Encoded, work: None) -> Array:
        return self._encoder.linear_scores(encoded.rows, encoded.dense[:, self._features], encoded.clock)

    def learn(self, batch: TrainingBatch, work: None) -> bool:
        return True
