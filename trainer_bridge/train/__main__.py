"""The command line of `rollout train`, and of `torchrun -m trainer_bridge.train`."""

import os
import sys
import tempfile
from typing import Any

import msgspec

from rollout.cli.config import refuse_leftovers, take, take_keys
from rollout.cli.flags import DryRun, add_flags, given_values
from rollout.cli.terminal import Parser, exit_status
from rollout.errors import InvalidInput, RolloutError, as_flags
from rollout.protocol.keys import Keys
from trainer_bridge.train.earlier_configs import migrated
from trainer_bridge.train.options import JSON_OPTIONS, OTHER_NAMES, TrainOptions


def build_parser() -> Parser:
    parser = Parser(
        "rollout train", description="Train a model by reinforcement learning.", allow_abbrev=False
    )
    parser.add_argument("--config", metavar="F.yaml", help="a file of settings; flags win")
    add_flags(parser, "the run", TrainOptions)
    add_flags(parser, "access, with --servers", Keys)
    add_flags(parser, "planning", DryRun)
    return parser


def _read(arguments: list[str]) -> tuple[TrainOptions, Keys, DryRun]:
    parser = build_parser()
    namespace, unknown = parser.parse_known_args(arguments)
    for flag in OTHER_NAMES.keys() & {each.partition("=")[0] for each in unknown}:
        parser.error(f"in place of {flag}, use {OTHER_NAMES[flag]}")
    parser.refuse(unknown, TrainOptions)
    flags = {key: value for key, value in vars(namespace).items() if key != "config"}
    values: dict[str, Any] = given_values(namespace)
    if "task" in values:
        values = migrated(values) | flags
    for name in JSON_OPTIONS:
        if isinstance(values.get(name), dict):
            values[name] = msgspec.json.encode(values[name]).decode()
    options, keys, planning = take(values, TrainOptions), take_keys(values), take(values, DryRun)
    refuse_leftovers(values, TrainOptions, Keys)
    return options, keys, planning


def _train(arguments: list[str]) -> int:
    options, keys, planning = _read(arguments)
    import torch

    from trainer_bridge.train import launch
    from trainer_bridge.train.inputs import check_sources
    from trainer_bridge.train.memory import fitting_run
    from trainer_bridge.train.plan import make_plan

    is_a_rank, gpus = "RANK" in os.environ, torch.cuda.device_count()
    local = int(os.environ["LOCAL_WORLD_SIZE"]) if is_a_rank else options.nproc or max(gpus, 1)
    if options.nproc not in (None, local) or (0 < gpus < local and not planning.dry_run):
        raise InvalidInput(f"--nproc {options.nproc}: there are {local} ranks, and {gpus} GPUs")
    plan = make_plan(
        options, int(os.environ["WORLD_SIZE"]) if is_a_rank else local, local, planning
    )
    memory = plan.gpu and fitting_run(plan, plan.gpu)
    if memory and planning.dry_run:
        print(memory.describe(plan))
        return 0
    check_sources(plan)
    if not is_a_rank and local > 1:
        return launch.run_ranks(arguments, local)
    with tempfile.TemporaryDirectory(prefix="rollout-train-") as folder:
        os.environ.update({} if is_a_rank else launch.rank_variables(0, 1, folder))
        launch.join_ranks()
        from trainer_bridge.train.loop import train

        status = train(plan, keys, memory.server_flags if memory else plan.server_flags())
        torch.distributed.destroy_process_group()
        return status


def main(arguments: list[str]) -> int:
    def command() -> int:
        try:
            return _train(arguments)
        except RolloutError as error:
            spelt_apart = [name for name in TrainOptions.__struct_fields__ if "_" in name]
            error.args = (
                as_flags(str(error).replace('on_error="drop"', "--on-error drop"), spelt_apart),
            )
            raise

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return exit_status(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
