"""Labelled events with the features that they had on arrival, for fitting trees and for the network's replay."""

from dataclasses import dataclass

from .arrays import Aligned, Array


@dataclass(frozen=True, eq=False)
class Examples(Aligned):
    """Every feature comes from earlier events only."""

    dense: Array  # float32 [n, features]: as the layout places them
    targets: Array  # [n, outputs]
    weights: Array  # [n]


@dataclass(frozen=True, eq=False)
class ReplayExamples(Examples):
    """As the replay buffer keeps them, with what the fallback's trees and the embeddings need too."""

    categories: Array  # uint64 [n, categorical columns]: hashes

    @classmethod
    def of(cls, examples: Examples, categories: Array) -> "ReplayExamples":
        return cls(**examples.state(), categories=categories)
