"""The `deepgbm` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

import logging
import os
import sys
from typing import Any, NoReturn

import click

from ..bootstrap.settings import ColumnSettings, TableSettings
from ..model.errors import DeepGBMError
from ..model.settings import ModelSettings, OnlineSettings
from ..online.settings import LearnerSettings
from ..stream.settings import KafkaSettings, RunSettings
from . import logs
from .options import SettingsCommand, with_settings
from .settings import FeedSettings, OutputSettings, PredictSettings, TailSettings

Values = dict[str, Any]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="deepgbm-stream")
def deepgbm() -> None:
    """Keep a tabular model learning from a Kafka topic.

    Every setting can also be a variable (--label is DEEPGBM_LABEL) or a key of the TOML file in --config.
    """


@with_settings(OutputSettings, ColumnSettings, TableSettings, ModelSettings)
@deepgbm.command(cls=SettingsCommand)
@click.argument("table")
def bootstrap(table: str, settings: Values) -> None:
    """Train a model on TABLE: a CSV, TSV, Parquet or JSON Lines file, a folder or a glob."""
    from .offline import bootstrap

    bootstrap(table, settings)


@with_settings(PredictSettings, TableSettings)
@deepgbm.command(cls=SettingsCommand)
@click.argument("directory")
@click.argument("table")
def predict(directory: str, table: str, settings: Values) -> None:
    """Print the predictions of the model in DIRECTORY for TABLE, as CSV."""
    from .offline import predict

    predict(directory, table, settings)


@with_settings(RunSettings, KafkaSettings, LearnerSettings, OnlineSettings)
@deepgbm.command(cls=SettingsCommand)
@click.argument("directory")
def run(directory: str, settings: Values) -> None:
    """Predict every event of a topic with the model in DIRECTORY, and learn from the labelled ones."""
    from .services import run

    run(directory, settings)


@with_settings(FeedSettings, KafkaSettings, TableSettings)
@deepgbm.command(cls=SettingsCommand)
@click.argument("table")
def feed(table: str, settings: Values) -> None:
    """Send the rows of TABLE to a topic as JSON events."""
    from .topics import feed

    feed(table, settings)


@with_settings(TailSettings, KafkaSettings)
@deepgbm.command(cls=SettingsCommand)
def tail(settings: Values) -> None:
    """Print the messages of a topic, one on each line."""
    from .topics import tail

    tail(settings)


@deepgbm.command()
@click.argument("directory")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def versions(directory: str, as_json: bool) -> None:
    """List the versions in DIRECTORY, oldest first."""
    from .versions import list_versions

    list_versions(directory, as_json)


@deepgbm.command()
def demo() -> None:
    """Run the whole job on real flights, with an embedded broker."""
    from .demo import demo

    demo()


def main() -> NoReturn:
    logs.configure()
    status = 1
    try:
        status = deepgbm(standalone_mode=False) or 0
        sys.stdout.flush()
    except DeepGBMError as error:
        logs.report(" ".join(str(error).splitlines()))
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        status = 130
    except BrokenPipeError:
        status = 141
    except Exception:
        logging.getLogger("deepgbm").exception("unexpected error")
    sys.stderr.flush()
    # Everything that matters is on disk or acknowledged by now. Faust's threads and a refit in LightGBM
    # would hold up an orderly exit for seconds.
    os._exit(status)
