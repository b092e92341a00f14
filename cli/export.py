"""`deepgbm export`: a version as an MLflow model."""

from pathlib import Path

import click

from ..online.mlflow_export import export_mlflow
from ..store.directory import VersionStore


def export_version(directory: str, path: Path, number: int | None) -> None:
    store = VersionStore(directory)
    version = store.read_model(number).version if number else store.latest_model()
    export_mlflow(version, path)
    click.echo(f"Exported version {version.header.version} to {path}")
