"""Makes flags of settings classes. A flag beats its `DEEPGBM_*` variable, which beats the TOML file."""

import math
import tomllib
import types
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo

from ..model.durations import READS_UNITS
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.settings import ONE_ON_EACH_LINE, Settings

_ALL_NAMES: set[str] = set()  # of the settings of every command, any of which a file may have
_MOST_USED = "Most used"  # the title of a section of the help
_GENERAL = "General"  # and of the section of --config and --help
_SHOWS_ALL = "deepgbm.help_all"  # in a context's `meta`, if --help-all was given


class _Setting(click.Option):
    """A flag that was made of a settings class."""

    section = "Options"  # of the help
    rank = math.inf  # its place among the most used


class Command(click.Command):
    """Shows its examples and the flags that most users need, and hands on only the settings that were given."""

    def __init__(self, *arguments: Any, examples: Sequence[str], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._examples = examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the examples, and then the flags by section. Without --help-all, only the most used ones."""
        with formatter.section("Example"):
            formatter.write("".join(f"  {example}\n" for example in self._examples))
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in sorted(self.get_params(ctx), key=lambda parameter: getattr(parameter, "rank", math.inf)):
            section = getattr(parameter, "section", _GENERAL)
            is_shown = ctx.meta.get(_SHOWS_ALL) or section in (_MOST_USED, _GENERAL)
            record = parameter.get_help_record(ctx)
            if is_shown and record:
                sections.setdefault(section, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse as click does, but refuse a repeated flag, of which click would keep the last."""
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and isinstance(option, click.Option) and not option.multiple:
                _refuse_repeat(option, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. In place of its flags it gets `settings`: those given, and where each came from."""
        if "config" not in ctx.params:
            return super().invoke(ctx)
        path = ctx.params.pop("config")
        in_file = _read_config(path)
        given = Given({})
        for option in self.params:
            if not isinstance(option, _Setting):
                continue
            name = str(option.name)
            value = ctx.params.pop(name)
            source = ctx.get_parameter_source(name)
            if source == ParameterSource.COMMANDLINE:
                given[name] = value
            elif source == ParameterSource.ENVIRONMENT:
                given[name] = value
                given.shared[name] = str(option.envvar)
            elif name in in_file and option.envvar:  # one without a variable is a flag only
                given[name] = in_file[name]
                given.shared[name] = str(path)
        ctx.params["settings"] = given
        return super().invoke(ctx)


def _refuse_repeat(option: click.Option, args: list[str]) -> None:
    """Refuse an option that occurs twice in `args`, unless it is a switch that is set the same way each time."""
    flag = option.opts[0]
    if not option.is_flag:
        way_on = "separate its values by commas" if "," in (option.metavar or "") else "give it once"
        raise DeepGBMError(f"{flag} is given more than once, and takes one value; {way_on}")
    for opposite in option.secondary_opts:
        if flag in args and opposite in args:
            raise DeepGBMError(f"{flag} and {opposite} contradict each other; give one")


def _read_config(path: Path | None) -> dict[str, Any]:
    """The settings in a TOML file, with underscores. It serves every command, so only a key of none is refused."""
    if path is None:
        return {}
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise DeepGBMError(f"cannot read the settings in {path}: {error}") from None
    values: dict[str, Any] = {}
    for key, value in written.items():
        name = key.replace("-", "_")
        if name in values:
            raise DeepGBMError(f"{path} has {key!r} twice, with hyphens and with underscores; keep one")
        values[name] = value
    if unknown := values.keys() - _ALL_NAMES:
        raise DeepGBMError(f"{path} has {min(unknown)!r}, which is no setting")
    return values


def with_settings(
    *classes: type[Settings],
    without: Collection[str] = (),
    hidden: Collection[str] = (),
    flag_only: Collection[str] = (),
    optional: Collection[str] = (),
    first: Sequence[str] = (),
) -> Callable[[Any], Any]:
    """Give a `Command` a flag for each field of `classes`. --help shows only the `first` ones.

    The `flag_only` ones mean something else to other commands, so variables and the file do not set them.
    The `hidden` ones are not in the help: the command takes them only to say why it cannot use them.
    The `optional` ones are not marked as required. A setting that two classes have gets the first one's flag.
    """

    def decorate(command: click.Command) -> click.Command:
        for settings in classes:
            for name, field in settings.model_fields.items():
                _ALL_NAMES.add(name)
                if name in without or any(parameter.name == name for parameter in command.params):
                    continue
                option = _option(name, field, name in optional)
                option.section = settings.__doc__ or option.section
                option.hidden = name in hidden
                if name in first:
                    option.section = _MOST_USED
                    option.rank = first.index(name)
                if name in flag_only:
                    option.envvar = None
                command.params.append(option)
        about = "A TOML file of settings, named as the flags are."
        path = click.Path(path_type=Path)
        command.params.append(click.Option(["--config"], type=path, envvar="DEEPGBM_CONFIG", help=about))
        quiet: dict[str, Any] = {"is_flag": True, "is_eager": True, "expose_value": False}
        command.params.append(click.Option(["--help-all"], callback=_help_all, help="Show every flag.", **quiet))
        return command

    return decorate


def _help_all(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        ctx.meta[_SHOWS_ALL] = True
        click.echo(ctx.get_help())
        ctx.exit()


def _help_of(field: FieldInfo, optional: bool) -> str:
    """A setting's docstring, with its default or the mark that it is required."""
    about = field.description or ""
    if field.is_required():
        return about if optional else f"{about}  [required]"
    if field.default in (None, (), False):
        return about
    default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    return f"{about}  [default: {default}]"


def _split_at_commas(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


def _option(name: str, field: FieldInfo, optional: bool) -> _Setting:
    """The flag and the variable for one setting, in the form that its type calls for. Pydantic parses the values."""
    flag = name.replace("_", "-")
    kind = _bare(field.annotation)
    common: dict[str, Any] = {"envvar": f"DEEPGBM_{name.upper()}", "help": _help_of(field, optional)}
    if READS_UNITS in field.metadata:
        return _Setting([f"--{flag}"], metavar="DURATION", **common)
    if kind is bool:
        return _Setting([f"--{flag}/--no-{flag}"], **common)
    if ONE_ON_EACH_LINE in field.metadata:
        return _Setting([f"--{flag}"], multiple=True, metavar="TEXT", type=_LinesInVariable(), **common)
    if kind == tuple[str, ...]:
        return _Setting([f"--{flag}"], multiple=True, metavar="COLUMN", type=_CommaSeparatedInVariable(), **common)
    if get_origin(kind) is tuple:
        metavar = {int: "N,N", float: "X,X"}.get(_bare(get_args(kind)[0]), "NAME,NAME")
        return _Setting([f"--{flag}"], type=_split_at_commas, metavar=metavar, **common)
    if get_origin(kind) is Literal:
        return _Setting([f"--{flag}"], metavar="|".join(get_args(kind)), **common)
    return _Setting([f"--{flag}"], metavar={int: "N", float: "X", Path: "FILE"}.get(kind, "TEXT"), **common)


class _CommaSeparatedInVariable(click.types.StringParamType):
    envvar_list_splitter = ","


class _LinesInVariable(click.types.StringParamType):
    """For a repeatable flag whose values may hold commas: its variable has one on each line."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [line for line in rv.splitlines() if line.strip()]


def _bare(annotation: Any) -> Any:
    """The type without `| None` and `Annotated`."""
    while get_origin(annotation) in (Union, types.UnionType, Annotated):
        annotation = get_args(annotation)[0]
    return annotation
