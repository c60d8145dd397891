"""Config files, and the structs that their values and the flags' are read into."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from rollout.errors import InvalidInput, name_some, nearest_hint
from rollout.protocol.keys import VARIABLES, Keys
from rollout.protocol.validation import convert

CONFIG_FORMAT_VERSION = 1

_JSON_FLAGS = (
    "env_options",
    "json_model_override_args",
    "chat_template_kwargs",
    "logit_bias",
    "json_schema",
)

Kind = TypeVar("Kind", bound=msgspec.Struct)


def read_config_file(path: Path) -> dict[str, Any]:
    """Read a YAML mapping of settings. Keys may be spelled with dashes, as flags are."""
    try:
        content = yaml.safe_load(path.read_bytes())  # bytes: YAML detects the encoding itself
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InvalidInput(f"{path}, line {line}, is not valid YAML") from None
    except (OSError, yaml.YAMLError) as error:
        raise InvalidInput(f"cannot read the config file {path}: {error}") from None
    if not isinstance(content, dict | None):
        raise InvalidInput(f"{path} must hold `key: value` lines")
    values = as_flag_values(content or {})
    version = values.pop("format_version", CONFIG_FORMAT_VERSION)
    if version != CONFIG_FORMAT_VERSION:
        raise InvalidInput(
            f"{path} has format_version {version!r}; this release reads {CONFIG_FORMAT_VERSION}"
        )
    return values


def as_flag_values(content: dict[Any, Any]) -> dict[str, Any]:
    """A file's values in the forms that flags give them."""
    values = {str(key).replace("-", "_"): value for key, value in content.items()}
    for name in ("reward", "reward_weights"):  # as flags, they are lists of NAME=VALUE
        if isinstance(given := values.get(name), dict):
            values[name] = [f"{key}={value}" for key, value in given.items()]
        elif isinstance(given, str):
            values[name] = [given]
    for name in _JSON_FLAGS:
        if isinstance(values.get(name), dict):
            values[name] = msgspec.json.encode(values[name]).decode()
    return values


def take(values: dict[str, Any], kind: type[Kind]) -> Kind:
    """Build `kind` from its keys in `values`, which are removed. Flags arrive as text."""
    own = {name: values.pop(name) for name in kind.__struct_fields__ if name in values}
    return convert(own, kind, strict=False)


def take_keys(values: dict[str, Any]) -> Keys:
    """`api_key:` with nothing after it is an empty key, not a missing one."""
    values |= {name: "" for name in VARIABLES if name in values and values[name] is None}
    return take(values, Keys)


def refuse_leftovers(values: dict[str, Any], *kinds: type[msgspec.Struct]) -> None:
    if values:
        known = (name for kind in kinds for name in kind.__struct_fields__ if name not in values)
        hint = nearest_hint(next(iter(values)), known)
        raise InvalidInput(f"the config file has unknown keys: {name_some(list(values))}{hint}")
