"""What MLflow loads from an exported model: the entry point of its `python_function` flavour."""

from typing import Any

from ..bootstrap.tables.pandas_frames import like
from .predictor import Predictor


class _ExportedModel:
    def __init__(self, directory: str) -> None:
        self._predictor = Predictor(directory)

    def predict(self, model_input: Any) -> Any:
        """The columns that `deepgbm predict` prints, for the pandas frame that MLflow passes."""
        return like(model_input, self._predictor.predict(model_input))


def _load_pyfunc(data_path: str) -> _ExportedModel:
    """MLflow calls it by this name."""
    return _ExportedModel(data_path)
