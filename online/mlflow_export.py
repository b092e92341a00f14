"""Writes a version as an MLflow model, which predicts as `deepgbm predict` does.

It holds the arrays that predict and a copy of the code that reads them, so it needs no pickle and no installation of
this package, and no later release changes its answers.
"""

import importlib.metadata
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..model.data.schema import Schema
from ..model.errors import DeepGBMError
from ..model.extras import extra
from ..store.directory import VersionStore
from ..store.version import Header, Progress, Version

_LAYERS = "model", "store", "learner", "bootstrap", "online"  # of this package: those that predicting imports
_LIBRARIES = (
    *("lazy-loader", "lightgbm", "mlflow", "msgspec", "numba", "numpy", "pandas", "polars", "pydantic"),
    *("safetensors", "sqlglot", "threadpoolctl", "xxhash", "zstandard"),
)


def export_mlflow(version: Version, path: Path) -> None:
    """Write the model to `path`, whole or not at all. `version` need have only the arrays that predict."""
    try:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise DeepGBMError(f"{path} is in use; give a new folder or an empty one")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # writing a folder is no reason to call anyone
        mlflow = extra("mlflow", "mlflow")
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as scratch:
            _save(mlflow, version, Path(scratch)).rename(path)
    except OSError as error:
        raise DeepGBMError(f"cannot write {path}: {error.strerror or error}") from None


def _save(mlflow: Any, version: Version, scratch: Path) -> Path:
    """Make the MLflow model within the empty folder `scratch`, and return its path."""
    header = version.header
    without_stream = replace(header, last_promoted=header.version, progress=Progress(), guard={})
    VersionStore(scratch / "versions").write(Version(without_stream, version.arrays))
    for layer in _LAYERS:
        source = Path(__file__).parents[1] / layer
        shutil.copytree(source, scratch / "deepgbm" / layer, ignore=shutil.ignore_patterns("__pycache__"))
    warnings.filterwarnings("ignore", ".*An input example was not provided")  # a version has no raw row to give
    mlflow.pyfunc.save_model(
        scratch / "exported",
        loader_module="deepgbm.online.mlflow_model",
        data_path=str(scratch / "versions"),
        code_paths=[str(scratch / "deepgbm")],
        pip_requirements=[f"{name}=={importlib.metadata.version(name)}" for name in _LIBRARIES],
        signature=_signature(mlflow, header.origin.schema),
        metadata=_metadata(header),
    )
    return scratch / "exported"


def _signature(mlflow: Any, schema: Schema) -> Any:
    """The columns that go in and come out.

    An input may have any type, as a table's cell may. MLflow would refuse whole numbers in a column of doubles, and
    numbers in one of strings. It drops a column that is not listed, so former names are listed too.
    """
    types = mlflow.types.schema
    former_names = [former for formers in schema.former_names.values() for former in formers]
    names = dict.fromkeys(filter(None, (schema.id, *schema.raw_inputs, *former_names)))
    required = set(schema.required_inputs) - schema.former_names.keys()
    inputs = [types.ColSpec(types.AnyType(), name, required=name in required) for name in names]

    outputs = [types.ColSpec(types.AnyType(), schema.id, required=False)] if schema.id else []
    if schema.task == "multiclass":
        outputs.append(types.ColSpec("string", "prediction"))
        outputs += [types.ColSpec("double", f"probability_{name}") for name in schema.classes]
    else:
        outputs.append(types.ColSpec("double", "prediction"))
    return mlflow.models.ModelSignature(types.Schema(inputs), types.Schema(outputs))


def _metadata(header: Header) -> dict[str, Any]:
    """Where the model comes from, and its scores as `deepgbm versions` lists them."""
    schema = header.origin.schema
    return {
        "model_id": header.model_id,
        "version": header.version,
        "task": schema.task,
        "label": schema.label,
        "classes": list(schema.classes),
        "columns": {kind: list(names) for kind, names in schema.by_kind.items()},
        "events_learned": header.progress.outcomes.get("learned", 0),
        "metrics": header.scores,
        "scored_events": header.scored_events,
    }
