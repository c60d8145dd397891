"""Compile every Triton specialisation for GPUs that need not be present, and show its resources.

The engine runs steps on meta tensors, and each launch that it makes is compiled as it was made.
Exits with 1 on a spill, on too much shared memory, or on a GEMM without matrix instructions.
"""

import argparse
import itertools
import os
import re

os.environ.pop("TRITON_INTERPRET", None)

import torch

from checks.collectives import NoPeers
from checks.compiling import arguments_of, compile_all, compile_for, registers_and_spills
from checks.shapes import LATER_FAMILIES, LLAMA_8B, MEASURED
from rollout.engine.execution.runner import Runner
from rollout.engine.process.startup import largest_step
from rollout.kernels import choose_kernels
from rollout.kernels.interface import LoraBatch
from rollout.kernels.triton.launch import Chip, recording
from rollout.models.config import read_spec
from rollout.models.decoder import Decoder
from rollout.models.shards import TensorParallel

META = torch.device("meta")
# The most for one block. sm_80 is held to the limit of sm_86, which shares its tilings.
SHARED_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
OTHER_MODELS = [
    LLAMA_8B
    | {"model_type": "qwen2", "head_dim": 64, "num_attention_heads": 14, "num_key_value_heads": 2},
    LLAMA_8B | {"head_dim": 96, "num_key_value_heads": 32},
    LLAMA_8B | {"head_dim": 256, "num_attention_heads": 16},
]
SHOWN = ("SIZE", "GROUP", "TOKENS", "ROWS", "DEPTH", "TERMS", "HEADS", "WIDTH", "VOCABULARY")
SHOWN_IF_SET = ("FOLDS", "GATED", "SPLITS", "bias", "key_norm", "gates")
NEED_MATRIX_INSTRUCTIONS = ("prefill", "decode", "matmul", "expert_matmul", "head_matmul", "lora")
NEED_MATRIX_INSTRUCTIONS += ("solve", "scan")


def describe(launch):
    given = arguments_of(launch)
    words = [launch.kernel.__name__.removesuffix("_kernel")]
    words += [f"{name.lower()}={given[name]}" for name in SHOWN if name in given]
    words += [n.lower() for n in SHOWN_IF_SET if given.get(n) is not None and given[n] is not False]
    return " ".join(words)


def launches_of(config, chip, is_exact, steps, layers=1, ranks=1):
    """Those of steps of so many (tokens, sequences). Steps with a prefill also score its prompt."""
    spec = read_spec(config, {}, {"num_hidden_layers": layers})
    with recording(chip) as launches:
        kernels = choose_kernels("triton", META, torch.bfloat16, is_exact)
        runner = Runner(Decoder(spec, kernels, TensorParallel(0, ranks, NoPeers())), None, pages=1)
        for tokens, sequences in steps:
            runner.launch(largest_step(tokens, sequences, spec.context_length))
    return launches


def shipped(chip):
    launches = []
    for is_exact in (False, True):
        for config in (*MEASURED.values(), *OTHER_MODELS):
            steps = [(3, 3), (64, 64), (256, 256), (3000, 3)]
            launches += launches_of(config, chip, is_exact, steps, layers=2)
        for config in LATER_FAMILIES:
            launches += launches_of(config, chip, is_exact, [(3, 3), (3000, 3)], layers=2)
    for config, ranks in itertools.product(MEASURED.values(), (2, 8)):
        launches += launches_of(config, chip, True, [(3, 3), (256, 256), (3000, 3)], ranks=ranks)
    with recording(chip) as adapted:
        x, out = torch.empty(2, 8, 1024, dtype=torch.bfloat16, device=META)
        lora = LoraBatch(torch.empty(8, dtype=torch.int64, device=META), (32,), {})
        choose_kernels("triton", META, torch.bfloat16).add_lora(out, x, lora, 0)
    return launches + adapted


def examine(launch, compiled, capability):
    name, (registers, spilled) = describe(launch), registers_and_spills(compiled)
    found = re.search(r"tcgen05\.mma|wgmma\.mma|mma\.sync", compiled.asm["ptx"])
    shared = compiled.metadata.shared
    faults = {
        "SPILLS": spilled > 0,
        "TOO MUCH SHARED MEMORY": shared > SHARED_BYTES[capability],
        "NO MATRIX INSTRUCTIONS": name.startswith(NEED_MATRIX_INSTRUCTIONS) and not found,
    }
    line = f"sm_{capability:<4}{name:55}{registers:9}{spilled:8}{shared:8}"
    line += f"  {found[0]}" if found else ""
    return line, [fault for fault, applies in faults.items() if applies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--chips", type=int, nargs="+", choices=SHARED_BYTES, default=list(SHARED_BYTES)
    )
    parser.add_argument("--allow-spills", action="store_true", help="for an older compiler")
    args, results = parser.parse_args(), []
    print(f"{'chip':7}{'kernel':55}registers spilled  shared  matrix")
    for capability in args.chips:
        compile_for(capability)
        compiled = compile_all(shipped(Chip(capability, 132)))
        for line, faults in sorted(examine(*each, capability) for each in compiled):
            print(line, *faults, flush=True)
            results.append(any(fault != "SPILLS" or not args.allow_spills for fault in faults))
    print(f"{len(results)} compiled, {sum(results)} with faults")
    raise SystemExit(any(results))


if __name__ == "__main__":
    main()
