"""The `deepgbm` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

import gc
import logging
import os
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import click
from click.core import ParameterSource

from ..bootstrap.settings import ColumnSettings, DeviceSettings, TableSettings
from ..model.errors import DeepGBMError
from ..model.settings import ModelSettings, OnlineSettings
from ..online.settings import (
    AdviceSettings,
    BacktestSettings,
    JoinSettings,
    LearnerSettings,
    RegistrySettings,
    ShapingSettings,
)
from ..stream.settings import CaptureSettings, KafkaSettings, RunSettings, ScoreSettings, ServeSettings
from . import logs
from .options import SettingsCommand, with_settings
from .settings import BacktestOutputSettings, FeedSettings, OutputSettings, PredictSettings, TailSettings

if TYPE_CHECKING:
    from ..model.store.requests import Action

Values = dict[str, Any]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="deepgbm-stream")
def deepgbm() -> None:
    """Keep a tabular model learning from a Kafka topic.

    Every setting can also be a variable (--label is DEEPGBM_LABEL) or a key of the TOML file in --config.
    A duration is seconds, or has a unit: 90s, 15m, 2h, 30d.
    """


@with_settings(OutputSettings, ColumnSettings, TableSettings, DeviceSettings, ModelSettings)
@deepgbm.command(cls=SettingsCommand)
@click.argument("table")
def bootstrap(table: str, settings: Values) -> None:
    """Train a model on TABLE: a CSV, TSV, Parquet or JSON Lines file, a folder or a glob."""
    from .offline import bootstrap

    bootstrap(table, settings)


@with_settings(PredictSettings, TableSettings, flag_only=["explain"])
@deepgbm.command(cls=SettingsCommand)
@click.argument("directory")
@click.argument("table")
def predict(directory: str, table: str, settings: Values) -> None:
    """Print the predictions of the model in DIRECTORY for TABLE, as CSV."""
    from .offline import predict

    predict(directory, table, settings)


@with_settings(
    *(
        BacktestSettings,
        BacktestOutputSettings,
        ColumnSettings,
        TableSettings,
        JoinSettings,
        DeviceSettings,
        ModelSettings,
    ),
    without=["lateness", "corrections"],
    flag_only=["predictions"],
)
@deepgbm.command(cls=SettingsCommand)
@click.argument("table")
def backtest(table: str, settings: Values) -> None:
    """Replay TABLE through the learner, and compare it with a frozen model and retrained LightGBM."""
    from .backtest import run_backtest

    run_backtest(table, settings)


@with_settings(
    *(RunSettings, KafkaSettings, AdviceSettings, RegistrySettings, ShapingSettings),
    *(JoinSettings, LearnerSettings, OnlineSettings),
)
@deepgbm.command(cls=SettingsCommand)
@click.argument("directory")
def run(directory: str, settings: Values) -> None:
    """Predict every event of a topic with the model in DIRECTORY, and learn from the labelled ones."""
    from .services import run

    run(directory, settings)


@with_settings(ScoreSettings, KafkaSettings, AdviceSettings, RegistrySettings, ShapingSettings)
@deepgbm.command(cls=SettingsCommand)
@click.argument("directory")
def score(directory: str, settings: Values) -> None:
    """Predict a share of a topic's events with the promoted version in DIRECTORY. Run as many as you need."""
    from .services import score

    by_flag = click.get_current_context().get_parameter_source("group") == ParameterSource.COMMANDLINE
    score(directory, settings, shared_group=not by_flag)


@with_settings(
    ServeSettings, AdviceSettings, ShapingSettings, KafkaSettings, without=["labels_where"], optional=["broker"]
)
@deepgbm.command(cls=SettingsCommand)
@click.argument("directory")
def serve(directory: str, settings: Values) -> None:
    """Answer HTTP requests with the promoted model in DIRECTORY: POST /predict, and KServe's V2 protocol."""
    from .serve import serve

    serve(directory, settings)


@with_settings(
    *(CaptureSettings, KafkaSettings, RegistrySettings, ShapingSettings, JoinSettings),
    without=["join_check", "max_waiting", "lateness", "replication_factor"],
    flag_only=["out"],
)
@deepgbm.command(cls=SettingsCommand)
def capture(settings: Values) -> None:
    """Save a topic as a Parquet table, with its late labels. A model made from it goes on where it ends."""
    from .topics import capture

    capture(settings)


@with_settings(FeedSettings, KafkaSettings, TableSettings, flag_only=["labels", "label_time"])
@deepgbm.command(cls=SettingsCommand)
@click.argument("table")
def feed(table: str, settings: Values) -> None:
    """Send the rows of TABLE to a topic as JSON events."""
    from .topics import feed

    feed(table, settings)


@with_settings(TailSettings, KafkaSettings, RegistrySettings)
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


def _add_operation(action: "Action", about: str, takes_version: bool = False) -> None:
    def operate(directory: str, version: int = 0) -> None:
        from .operate import operate

        operate(directory, action, version)

    version = [click.Argument(["version"], type=click.IntRange(min=1))] if takes_version else []
    deepgbm.add_command(click.Command(action, None, operate, [click.Argument(["directory"]), *version], about))


_add_operation("rollback", "Go back to the model of VERSION. The stream keeps its position.", takes_version=True)
_add_operation("pin", "Have VERSION make the predictions, while learning goes on behind it.", takes_version=True)
_add_operation("unpin", "Have the learning model make the predictions again.")
_add_operation("pause", "Stop learning. Events are still predicted.")
_add_operation("resume", "Learn again after a pause.")


@deepgbm.command()
def demo() -> None:
    """Run the whole job on real flights, with an embedded broker."""
    from .demo import demo

    demo()


def main() -> NoReturn:
    gc.set_threshold(200_000)  # imports and batches make many objects, and few cycles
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
