"""What MLflow loads from an exported model: the entry point of its `python_function` flavour."""

from typing import Any

from ..bootstrap.tables.pandas_frames import like
from .predictor import Predictor, schema_of


class _ExportedModel:
    def __init__(self, directory: str) -> None:
        self._predictor = Predictor(directory)
        # A caller has no way to give fresh related rows, so each source is said to have none.
        sources = schema_of(self._predictor).related
        self._no_fresh_rows = {source.name: [] for source in sources if not source.is_static}

    def predict(self, model_input: Any) -> Any:
        """The columns that `deepgbm predict` prints, for the pandas frame that MLflow passes."""
        return like(model_input, self._predictor.predict(model_input, related=self._no_fresh_rows))


def _load_pyfunc(data_path: str) -> _ExportedModel:
    """MLflow calls it by this name."""
    return _ExportedModel(data_path)
