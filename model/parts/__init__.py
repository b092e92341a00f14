"""What the stacker weighs."""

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
