"""The `rollout` command. Imports nothing heavy before it has read its arguments."""

import argparse
import gc
import importlib.util
import logging
import os
import sys
from typing import Any

from msgspec.structs import replace

from rollout.cli.config import refuse_leftovers, take, take_keys
from rollout.cli.flags import DryRun, add_flags, given_values
from rollout.cli.sglang_flags import screen_sglang_flags
from rollout.cli.terminal import Parser, exit_status
from rollout.errors import InvalidInput, missing_extra, name_some
from rollout.offline.options import RESCORE_OPTIONS, RunOptions
from rollout.protocol.keys import Keys
from rollout.protocol.settings import SERVER_ONLY, Settings


def build_parser() -> Parser:
    parser = Parser(prog="rollout", description="Generate rollouts for reinforcement learning.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("--config", metavar="F.yaml", help="a file of settings; flags win")
        return added

    serve = command("serve", "Serve a model over HTTP.")
    add_flags(serve, "settings", Settings)
    add_flags(serve, "access", Keys)
    add_flags(serve, "planning", DryRun)
    run = command("run", "Sample from every prompt in a file.")
    add_flags(run, "the run", RunOptions)
    add_flags(run, "access, with --server", Keys)
    add_flags(run, "the engine", Settings, without=SERVER_ONLY)
    commands.add_parser("train", help="Train a model on a file of prompts.", add_help=False)
    summary = "Serve a page that shows runs and their samples."
    view = commands.add_parser("view", help=summary, description=summary, allow_abbrev=False)
    view.add_argument(
        "paths", nargs="+", metavar="PATH", help="a RunLog's folder, or a sample file"
    )
    view.add_argument("--host", default="127.0.0.1", help="default: loopback")
    view.add_argument("--port", type=int, default=30100, help="default: 30100; 0 is any free one")
    view.add_argument("--tokenizer", help="a folder or a cached hub name, if a run has none")
    view.add_argument(
        "--api-key", help="the password to ask for; default beyond loopback: $ROLLOUT_API_KEY"
    )
    view.add_argument(
        "--allow-unauthenticated", action="store_true", help="listen beyond loopback without a key"
    )
    view.add_argument(
        "--allowed-hosts", nargs="+", default=[], help="further names to answer to without a key"
    )
    return parser


def _take_settings(values: dict[str, Any]) -> Settings:
    if "model_path" not in values:
        raise InvalidInput("--model-path is required")
    return take(values, Settings)


def _serve(values: dict[str, Any]) -> None:
    settings = _take_settings(values)
    keys, planning = take_keys(values).or_from_environment(), take(values, DryRun)
    refuse_leftovers(values, Settings, RunOptions, Keys)
    if planning.dry_run:
        from rollout.frontend.dry_run import dry_run

        return dry_run(settings, planning.gpu_memory)
    logging.getLogger("rollout").setLevel(settings.log_level.upper())
    # transformers imports torch if it can, which would cost this process seconds and memory.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    if settings.node_rank:
        from rollout.frontend.replicas.node import run_node

        return run_node(settings)
    gc.disable()  # until it serves: start-up makes many objects, and little garbage
    import uvloop

    from rollout.server.serve import serve

    uvloop.run(serve(settings, keys))


def _run(values: dict[str, Any]) -> None:
    given = set(values)
    options = take(values, RunOptions)
    keys = take_keys(values)
    if options.rescore and (needless := sorted(given - RESCORE_OPTIONS)):
        raise InvalidInput(f"--rescore samples nothing: drop {name_some(needless)}")
    if options.server and values.keys() & set(Settings.__struct_fields__):
        raise InvalidInput(
            f"with --server, the server's settings apply: drop {name_some(list(values))}"
        )
    if "random_seed" in values:  # from a config file: it is no flag of this command
        raise InvalidInput("random_seed: a run's samples take their seeds from `seed`")
    if values.get("sampling_defaults") == "model":
        raise InvalidInput("sampling_defaults is for a server's chats: give a run its temperature")
    settings = None if options.server or options.rescore else _take_settings(values)
    if settings and settings.weight_staging == "auto":  # a run never updates its weights
        settings = replace(settings, weight_staging="none")
    refuse_leftovers(values, Settings, RunOptions, Keys)
    from rollout.offline.run import run

    run(options, settings, keys)


def _view(values: dict[str, Any]) -> None:
    for package in ("duckdb", "plotly", "stringzilla"):
        if importlib.util.find_spec(package) is None:
            raise missing_extra("rollout view", "duckdb plotly stringzilla", "view")
    from rollout.view.app import view

    view(**values)


def _command(arguments: list[str] | None) -> None:
    parser = build_parser()
    namespace, unknown = parser.parse_known_args(arguments)
    command = vars(namespace).pop("command")
    if command == "train":  # the trainer's side is another program, which this one becomes
        os.execv(sys.executable, [sys.executable, "-m", "trainer_bridge.train", *unknown])
    unknown = screen_sglang_flags(unknown) if command == "serve" else unknown
    parser.refuse(unknown, Settings, Keys, *[RunOptions] * (command == "run"))
    if command == "view":
        _view(vars(namespace))
    else:
        (_serve if command == "serve" else _run)(given_values(namespace))


def main(arguments: list[str] | None = None) -> int:
    return exit_status(lambda: _command(arguments))
