"""The model and its versions. Only the names below are public."""

from .errors import DeepGBMError

__all__ = ["DeepGBMError"]
