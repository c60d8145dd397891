"""Command-line flags from a struct's fields, and their values over those of a config file."""

import argparse
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import inspect

from rollout.cli.config import read_config_file
from rollout.errors import InvalidInput, flag_of
from rollout.protocol.settings import described

# SGLang's other spellings.
_ALIASES = {
    "model_path": ["--model"],
    "tp_size": ["--tp", "--tensor-parallel-size"],
    "dp_size": ["--dp", "--data-parallel-size"],
}


class DryRun(msgspec.Struct, frozen=True, kw_only=True):
    dry_run: Annotated[
        bool, described("print the plan of each GPU's memory, and start nothing")
    ] = False
    gpu_memory: Annotated[str | None, described("such as 80GB; default: this machine's GPU")] = None

    def __post_init__(self) -> None:
        if self.gpu_memory is not None and not self.dry_run:
            raise InvalidInput("--gpu-memory needs --dry-run")


class _OnOrOff(argparse.Action):
    """`--x` and `--no-x`. argparse's own kind would take `--no-stop-trim` for a negation."""

    def __init__(self, option_strings: list[str], **options: Any) -> None:
        self._on = option_strings
        negated = [f"--no-{each.removeprefix('--')}" for each in option_strings]
        super().__init__([*option_strings, *negated], nargs=0, **options)

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, flag in self._on)

    def format_usage(self) -> str:
        return " | ".join(self.option_strings)


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    kind: type[msgspec.Struct],
    without: tuple[str, ...] = (),
) -> None:
    group = parser.add_argument_group(title)
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        if field.name in without:
            continue
        shape = field.type
        text = ""
        if isinstance(shape, inspect.Metadata):
            text = (shape.extra_json_schema or {}).get("description", "")
            shape = shape.type
        if isinstance(shape, inspect.UnionType):
            shape = next(each for each in shape.types if not isinstance(each, inspect.NoneType))
        options: dict[str, Any] = {"metavar": "N" if isinstance(shape, inspect.IntType) else "X"}
        if isinstance(shape, inspect.BoolType):
            options = {"action": _OnOrOff}
        elif isinstance(shape, inspect.LiteralType):
            options = {"choices": shape.values}
        elif isinstance(shape, inspect.ListType):
            options |= {"action": "extend", "nargs": "+"}
        if field.default not in (None, "", msgspec.NODEFAULT) and field.default is not False:
            text = f"{text} (default: {field.default})"
        flag = flag_of(field.name)
        group.add_argument(
            flag,
            *_ALIASES.get(field.name, ()),
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **options,
        )


def given_values(namespace: argparse.Namespace) -> dict[str, Any]:
    """The config file's values, overridden by the flags. The structs supply the defaults."""
    flags = dict(vars(namespace))
    config = flags.pop("config", None)
    return (read_config_file(Path(config)) if config else {}) | flags
