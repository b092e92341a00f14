"""The part that gives the stacker the scores of the texts and lists.

It has no weights. They belong to the `Tokens` encoder, which must learn them before the trees are fitted.
"""

from ..arrays import Array, State
from ..blueprint import Blueprint
from ..changes import NO_COLUMNS, Coarse
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..features.tokens import Tokens
from .part import Encoded, Part


class TokenScores(Part[None]):
    name = "tokens"
    switches = ("linear",)
    score_names = ("texts and lists", "columns beside them")
    first_share = 9  # against 1 for most parts: it alone sees the words, and it sees the other columns too

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._encoder, self._feature_places = layout.locate(Tokens)

    @classmethod
    def used_by(cls, blueprint: Blueprint) -> bool:
        return bool(blueprint.schema.token_columns) and super().used_by(blueprint)

    def coarse(self) -> Coarse:
        """The encoder's table may be thinned in a scorer's deltas, but predicting reads all of its columns."""
        return {f"layout.{Tokens.kind}.filter.table": NO_COLUMNS}

    def prepare(self, encoded: Encoded) -> None:
        """Predicting and learning share no work."""

    def scores(self, encoded: Encoded, work: None) -> Array:
        """The text filter's prediction in two shares: [n, (the tokens', the other columns'), outputs]."""
        token_features = encoded.dense[:, self._feature_places]
        return self._encoder.linear_scores(encoded.rows, token_features, encoded.clock)

    def learn(self, batch: TrainingBatch, work: None) -> bool:
        """Nothing to do: the layout has the encoder learn."""
        return True
