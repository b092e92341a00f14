"""The parts of the model: predictors that each give scores, which the stacker weighs and adds up."""

from typing import Any

from .factors import Factors
from .interactions import Interactions
from .linear import Linear
from .network import Network
from .part import Part
from .token_scores import TokenScores
from .trees import Trees

PARTS: list[type[Part[Any]]] = [
    Network,
    Trees,
    Linear,
    TokenScores,
    Factors,
    Interactions,
]
