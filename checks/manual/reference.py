"""Write the reference of the flags and of the Python API from the source.

python -m checks.manual.reference
"""

import argparse
import ast
import inspect
import re
import textwrap
from pathlib import Path

import rollout
import trainer_bridge
from rollout import cli
from trainer_bridge.train import __main__ as train

FOLDER = Path(__file__).parents[2] / "docs/reference"
NOTE = "<!-- Generated from the source by `make docs`. Do not edit. -->"
WIDTH = 90


def _flag_row(action):
    value = "" if action.nargs == 0 or not action.option_strings else f" {action.metavar or 'X'}"
    names = [x for x in action.option_strings if f"--{x[5:]}" not in action.option_strings]
    shown = ", ".join(f"`{name}`" for name in names[1:])
    first = f"`{(names or [action.metavar])[0]}{value}{' ...' * (action.nargs == '+')}`"
    choices = (
        f"One of {', '.join(f'`{x}`' for x in sorted(action.choices))}. " if action.choices else ""
    )
    meaning = (choices + action.help.strip().replace("%%", "%")).replace("|", "\\|")
    return f"| {', '.join(filter(None, [first, shown]))} | {meaning.replace('<', '&lt;')} |"


def flags():
    (commands,) = (x for x in cli.build_parser()._actions if x.dest == "command")
    lines = [
        "# Flags",
        "",
        "A switch `--x` is turned off by `--no-x`. In a config file, `--max-new-tokens 8` is "
        "`max_new_tokens: 8`.",
    ]
    for name, parser in (commands.choices | {"train": train.build_parser()}).items():
        lines += ["", f"## rollout {name}", "", parser.description]
        for group in parser._action_groups:
            actions = [x for x in group._group_actions if not isinstance(x, argparse._HelpAction)]
            if actions:
                lines += [
                    "",
                    f"| {group.title[0].upper()}{group.title[1:]} | Meaning |",
                    "|---|---|",
                ]
                lines += map(_flag_row, actions)
    return lines


def _tree_of(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _signature(name, function):
    """As the source spells it, without `self`."""
    node = _tree_of(function)
    parts, opening = ast.unparse(node.args), f"{name}("
    parts = re.sub(r"^self(: '\w+')?(, /)?(, )?", "", parts)
    parts = parts.replace("=", " = ").replace("'", '"')
    result = f" -> {ast.unparse(node.returns)}" if function.__name__ != "__init__" else ""
    text = f"{opening}{parts}){result}"
    if len(text) > WIDTH:
        each = re.sub(r", (?=[*/]|\w+: )", ",\n    ", parts)
        text = f"{opening}\n    {each},\n){result}"
    return text


def _entry(name, function, prefix=""):
    function = inspect.unwrap(function)
    return [
        "",
        "```python",
        prefix + _signature(name, function),
        "```",
        "",
        inspect.cleandoc(function.__doc__ or ""),
    ]


def _fields(kind):
    """A record's public fields, with their comments."""
    source, tree = textwrap.dedent(inspect.getsource(kind)).splitlines(), _tree_of(kind)
    lines, end = [], tree.lineno
    for node in tree.body:
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            lines += [line[4:] for line in source[end : node.end_lineno] if line.strip()]
        end = node.end_lineno
    return ["", "```python", *lines, "```"] if lines else []


def _members(kind):
    """`RolloutClient` has a blocking form of each method of `AsyncRolloutClient`, listed there."""
    for name, member in vars(kind).items():
        if isinstance(member, property) and name[0] != "_":
            yield from ["", f"`{name}` is a property. {inspect.getdoc(member) or ''}"]
        elif inspect.isfunction(member) and (name[0] != "_" or name in ("__init__", "__call__")):
            own = inspect.unwrap(member)
            if (
                own.__qualname__.startswith(f"{kind.__name__}.")
                and own.__code__.co_filename[0] != "<"
            ):
                shown = {"__init__": kind.__name__, "__call__": kind.__name__.lower()}.get(
                    name, name
                )
                yield from _entry(shown, own, "async " * inspect.iscoroutinefunction(own))


def python():
    lines = ["# Python API"]
    for package in (rollout, trainer_bridge):
        for name in package.__all__:
            thing = getattr(package, name)
            lines += ["", f"## {package.__name__}.{name}"]
            if inspect.isfunction(thing):
                lines += _entry(name, thing)
                continue
            about = ast.get_docstring(_tree_of(thing)) or ""
            lines += ["", re.sub(r"(?ms)^>>>.*", r"```pycon\n\g<0>\n```", about)]
            if thing is rollout.Settings:
                lines += [
                    "",
                    "Its fields are [the flags of `rollout serve`](flags.md#rollout-serve).",
                ]
            else:
                lines += [*_fields(thing), *_members(thing)]
    return lines


def pages():
    texts = {make.__name__: "\n".join(x.rstrip() for x in make()) for make in (flags, python)}
    tidy = {name: re.sub(r"\n{3,}", "\n\n", text).strip() for name, text in texts.items()}
    return {FOLDER / f"{name}.md": f"{text}\n\n{NOTE}\n" for name, text in tidy.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
