"""The `deepgbm` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

import gc
import logging
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from ..bootstrap.settings import ColumnSettings, DeviceSettings, RelatedSettings, RelatedTables, TableSettings
from ..learner.settings import ChoiceSettings, JoinSettings, LearnerSettings, PolicySettings
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.settings import ModelSettings, OnlineSettings
from ..online.evaluation.settings import NOT_IN_A_BACKTEST, BacktestSettings, EvaluateSettings
from ..online.records.settings import RegistrySettings, TransformSettings
from ..stream.http.settings import ServeSettings
from ..stream.settings import CaptureSettings, KafkaSettings, RunSettings, ScoreSettings
from . import logs
from .options import Command, with_settings
from .settings import (
    BacktestOutputSettings,
    CompareSettings,
    FeedSettings,
    LabelTopicSettings,
    OutputSettings,
    PredictSettings,
    TailSettings,
)

if TYPE_CHECKING:
    from ..store.requests import Action

_OBJECTS_PER_COLLECTION = 200_000  # far above Python's own, as imports and batches make many objects and few cycles


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="deepgbm-stream")
def deepgbm() -> None:
    """Keep a tabular model learning from a Kafka topic.

    To begin: `demo` shows it at work, `backtest` tries it on your table, `bootstrap` makes a model and `run` keeps it
    learning.

    Every setting can also be a variable (--label is DEEPGBM_LABEL) or a key of the TOML file in --config.
    A duration is seconds, or has a unit: 90s, 15m, 2h, 30d.
    """


@with_settings(
    OutputSettings,
    ColumnSettings,
    RelatedSettings,
    TableSettings,
    DeviceSettings,
    ModelSettings,
    TransformSettings,
    hidden=TransformSettings.OF_TOPICS,
    flag_only=["related", "force"],
    first=["label", "out", "id", "time", "label_time", "related", "ignore", "replace"],
)
@deepgbm.command(
    cls=Command, examples=["deepgbm bootstrap orders.parquet --label returned --id order --out orders-model"]
)
@click.argument("table")
def bootstrap(table: str, settings: Given) -> None:
    """Train a model on TABLE: a CSV, TSV, Parquet or JSON Lines file, a folder or a glob."""
    from .offline import bootstrap

    bootstrap(table, settings)


@with_settings(
    PredictSettings,
    RelatedTables,
    TableSettings,
    TransformSettings,
    hidden=TransformSettings.OF_TOPICS,
    flag_only=["explain", "related"],
    first=["version", "explain", "quantiles", "related"],
)
@deepgbm.command(cls=Command, examples=["deepgbm predict orders-model new-orders.csv > predictions.csv"])
@click.argument("directory")
@click.argument("table")
def predict(directory: str, table: str, settings: Given) -> None:
    """Print the predictions of the model in DIRECTORY for TABLE, as CSV."""
    from .offline import predict

    predict(directory, table, settings)


@with_settings(
    *(
        BacktestSettings,
        BacktestOutputSettings,
        ColumnSettings,
        RelatedSettings,
        TableSettings,
        JoinSettings,
        DeviceSettings,
        ModelSettings,
        TransformSettings,
    ),
    without=NOT_IN_A_BACKTEST,
    hidden=TransformSettings.OF_TOPICS,
    flag_only=["predictions", "related"],
    first=["label", "report", "id", "time", "label_time", "related", "block", "ignore"],
)
@deepgbm.command(
    cls=Command, examples=["deepgbm backtest orders.parquet --label returned --time placed_at --report report.html"]
)
@click.argument("table")
def backtest(table: str, settings: Given) -> None:
    """Replay TABLE through the learner, and compare it with retrained LightGBM, a constant and a frozen model."""
    from .backtest import run_backtest

    run_backtest(table, settings)


@with_settings(
    *(RunSettings, KafkaSettings, PolicySettings, ChoiceSettings, RegistrySettings, TransformSettings),
    *(JoinSettings, LearnerSettings, OnlineSettings),
    first=[
        "broker",
        "events",
        "predictions",
        "labels",
        "label_wait",
        "default_label",
        "alert_rate",
        "explain",
        "metrics_port",
    ],
)
@deepgbm.command(
    cls=Command,
    examples=["deepgbm run orders-model --broker HOST:PORT --events orders --predictions orders.predictions"],
)
@click.argument("directory")
def run(directory: str, settings: Given) -> None:
    """Predict every event of a topic with the model in DIRECTORY, and learn from the labelled ones."""
    from .services import run

    run(directory, settings)


@with_settings(
    ScoreSettings,
    KafkaSettings,
    PolicySettings,
    ChoiceSettings,
    RegistrySettings,
    TransformSettings,
    first=["broker", "events", "predictions", "alert_rate", "explain", "metrics_port"],
)
@deepgbm.command(
    cls=Command,
    examples=["deepgbm score orders-model --broker HOST:PORT --events orders --predictions orders.predictions"],
)
@click.argument("directory")
def score(directory: str, settings: Given) -> None:
    """Predict a share of a topic's events with the promoted version in DIRECTORY. Run as many as you need."""
    from .services import score

    score(directory, settings)


@with_settings(
    ServeSettings,
    PolicySettings,
    ChoiceSettings,
    TransformSettings,
    KafkaSettings,
    RegistrySettings,
    without=["labels_where"],
    optional=["broker"],
    first=["port", "host", "token", "top", "value", "threshold", "alert_rate", "explain", "broker", "events"],
)
@deepgbm.command(
    cls=Command,
    examples=["deepgbm serve orders-model --port 8080", "curl 127.0.0.1:8080/predict -d '{\"price\": 12.5}'"],
)
@click.argument("directory")
def serve(directory: str, settings: Given) -> None:
    """Answer HTTP requests with the promoted model in DIRECTORY: POST /predict and /choose, and KServe's V2."""
    from .serve import serve

    serve(directory, settings)


@with_settings(
    *(CaptureSettings, KafkaSettings, RegistrySettings, TransformSettings, JoinSettings),
    without=["join_check", "max_waiting", "replication_factor"],
    flag_only=["out"],
    first=["broker", "events", "out", "labels", "id", "label", "rows"],
)
@deepgbm.command(cls=Command, examples=["deepgbm capture --broker HOST:PORT --events orders --out orders.parquet"])
def capture(settings: Given) -> None:
    """Save a topic as a Parquet table, with its late labels. A model made from it goes on where it ends."""
    from .topics import capture

    capture(settings)


@with_settings(
    FeedSettings,
    KafkaSettings,
    TableSettings,
    flag_only=["labels", "label_time"],
    first=["broker", "topic", "id", "rate"],
)
@deepgbm.command(cls=Command, examples=["deepgbm feed new-orders.csv --broker HOST:PORT --topic orders"])
@click.argument("table")
def feed(table: str, settings: Given) -> None:
    """Send the rows of TABLE to a topic as JSON events."""
    from .topics import feed

    feed(table, settings)


@with_settings(
    TailSettings,
    KafkaSettings,
    RegistrySettings,
    hidden=["replication_factor"],
    first=["broker", "topic", "start", "count"],
)
@deepgbm.command(cls=Command, examples=["deepgbm tail --broker HOST:PORT --topic orders.predictions --count 10"])
def tail(settings: Given) -> None:
    """Print the messages of a topic, one on each line."""
    from .topics import tail

    tail(settings)


@deepgbm.command(cls=Command, examples=["deepgbm versions orders-model"])
@click.argument("directory")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def versions(directory: str, as_json: bool) -> None:
    """List the versions in DIRECTORY, oldest first."""
    from .versions import list_versions

    list_versions(directory, as_json)


@deepgbm.command(cls=Command, examples=["deepgbm status orders-model"])
@click.argument("directory")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def status(directory: str, as_json: bool) -> None:
    """Say how the model in DIRECTORY is doing, and what has changed in its events."""
    from .status import print_status

    print_status(directory, as_json)


@with_settings(
    *(
        CompareSettings,
        LabelTopicSettings,
        TableSettings,
        KafkaSettings,
        RegistrySettings,
        TransformSettings,
        JoinSettings,
    ),
    without=["join_check", "max_waiting", "replication_factor", "memory_rows"],
    optional=["broker"],
    first=["label", "id", "broker"],
)
@deepgbm.command(
    cls=Command,
    examples=[
        "deepgbm compare orders-model@1 orders-model last-week.parquet",
        "deepgbm compare topic:old topic:new topic:orders --label returned --id order --broker HOST:PORT",
    ],
)
@click.argument("first")
@click.argument("second")
@click.argument("table", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def compare(first: str, second: str, table: str | None, as_json: bool, settings: Given) -> None:
    """Say whether SECOND predicts the labelled events in TABLE better than FIRST does.

    Each is a model's directory, DIRECTORY@VERSION, a file of predictions, or topic:NAME for published ones.
    TABLE may be a topic too. Without it, two models that have run on the same topics are compared on those.
    """
    if table is None:
        from .challenge import compare_learners

        settings.refuse_flags(settings, "needs TABLE, the labelled events to compare on")
        compare_learners(first, second, as_json)
        return
    from .compare import run_comparison

    run_comparison((first, second), table, settings, as_json)


@with_settings(
    *(ChoiceSettings, EvaluateSettings, LabelTopicSettings, JoinSettings),
    *(TableSettings, KafkaSettings, RegistrySettings, TransformSettings),
    without=["top", "holdout", "holdout_by", "join_check", "max_waiting", "replication_factor", "memory_rows"],
    optional=["broker"],
    first=["value", "gain", "explore", "propensity", "broker", "labels", "label_wait", "default_label"],
)
@deepgbm.command(cls=Command, examples=["deepgbm evaluate shop-model@1 last-week.parquet --value 'prediction * price'"])
@click.argument("model")
@click.argument("log")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
def evaluate(model: str, log: str, as_json: bool, settings: Given) -> None:
    """Estimate what MODEL would have gained, had it made the choices in LOG.

    MODEL is a directory or DIRECTORY@VERSION. LOG is a table with propensities, as `capture` writes, or topic:NAME.
    """
    from .evaluate import run_evaluation

    run_evaluation(model, log, settings, as_json)


def _add_operation(action: "Action", about: str, takes_version: bool = False) -> None:
    """Add the command `action`, which takes a model's directory and perhaps a version, and asks that of the model."""

    def operate(directory: str, version: int = 0) -> None:
        from .operate import operate

        operate(directory, action, version)

    arguments = [click.Argument(["directory"])]
    example = f"deepgbm {action} orders-model"
    if takes_version:
        arguments.append(click.Argument(["version"], type=click.IntRange(min=1)))
        example += " 12"
    deepgbm.add_command(Command(action, callback=operate, params=arguments, help=about, examples=[example]))


_add_operation("rollback", "Go back to the model of VERSION. The stream keeps its position.", takes_version=True)
_add_operation("pin", "Have VERSION make the predictions, while learning goes on behind it.", takes_version=True)
_add_operation("unpin", "Have the learning model make the predictions again.")
_add_operation("pause", "Stop learning. Events are still predicted.")
_add_operation("resume", "Learn again after a pause.")


@deepgbm.command(cls=Command, examples=["deepgbm replace orders-model challenger"])
@click.argument("directory")
@click.argument("new")
@click.option("--force", is_flag=True, help="Even if NEW is worse, or has read further in the stream.")
def replace(directory: str, new: str, force: bool) -> None:
    """Have the model in NEW take over DIRECTORY's place in the stream. `rollback` undoes it."""
    from .challenge import replace_model

    replace_model(directory, new, force)


@deepgbm.command(cls=Command, examples=["deepgbm columns orders-model --add coupon:categorical --rename price=amount"])
@click.argument("directory")
@click.option(
    "--add",
    multiple=True,
    metavar="NAME:ROLE",
    help="numeric, categorical, text, list, vector-LENGTH, entity, ignored, or class for a label's new class. "
    "Without a role, the one that `status` proposes.",
)
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Both names are then read.")
@click.option("--drop", multiple=True, metavar="NAME", help="It is then ignored. It may be a related table.")
@click.option("--related", multiple=True, metavar="NAME=TABLE", help="A related table to add, with its rows so far.")
@click.option("--related-key", multiple=True, metavar="NAME=COLUMN", help="Its keys, as for `bootstrap`.")
def columns(
    directory: str, add: tuple[str, ...], rename: tuple[str, ...], drop: tuple[str, ...], **related: tuple[str, ...]
) -> None:
    """Change the columns of the model in DIRECTORY, and keep what it has learned. Each flag is repeatable."""
    from .operate import change_columns

    change_columns(directory, add, rename, drop, related)


@deepgbm.command(
    cls=Command,
    examples=["deepgbm forget orders-model customer=c17 customer=c42", "deepgbm forget orders-model --file gone.csv"],
)
@click.argument("directory")
@click.argument("pairs", nargs=-1, metavar="COLUMN=VALUE...")
@click.option("--file", metavar="FILE", type=Path, help="A CSV file of values, with one column and its name on top.")
def forget(directory: str, pairs: tuple[str, ...], file: Path | None) -> None:
    """Erase all that the model in DIRECTORY keeps under these values, from every version. It cannot be undone."""
    from .forget import forget_values

    forget_values(directory, pairs, file)


@deepgbm.command(cls=Command, examples=["deepgbm export orders-model --mlflow exported"])
@click.argument("directory")
@click.option("--mlflow", required=True, metavar="PATH", type=Path, help="The folder to write: new, or empty.")
@click.option("--version", type=click.IntRange(min=1), metavar="N", help="The version. By default the latest.")
def export(directory: str, mlflow: Path, version: int | None) -> None:
    """Write the model in DIRECTORY as an MLflow model, which predicts as `predict` does."""
    from .export import export_version

    export_version(directory, mlflow, version)


@deepgbm.command(cls=Command, examples=["deepgbm demo"])
def demo() -> None:
    """Run the whole job on real flights, with an embedded broker."""
    from .display import Display

    click.echo("Loading the libraries. A first run also compiles the model's loops.")
    with Display():
        from .demo import demo

    demo()


def main() -> NoReturn:
    """Run the command line, say in one line why it failed if it did, and end the process."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads would spin at the start, and are never used
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    logs.configure()
    status = 1
    try:
        status = deepgbm(standalone_mode=False) or 0
        sys.stdout.flush()
    except DeepGBMError as error:
        logs.report(" ".join(str(error).splitlines()))
    except ModuleNotFoundError as error:
        logs.report(f"this command needs {error.name}, which this installation leaves out")
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        status = 128 + signal.SIGINT  # as a shell reports it
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except Exception:
        logging.getLogger("deepgbm").exception("unexpected error")
    sys.stderr.flush()
    # Everything that matters is on disk or acknowledged by now. Faust's threads and a refit in LightGBM
    # would hold up an orderly exit for seconds.
    os._exit(status)
