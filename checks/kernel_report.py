"""Compile every Triton specialisation for GPUs that need not be present, and show its resources.

The engine runs steps on meta tensors, and each launch that it makes is compiled as it was made.
Exits with 1 on a spill, on too much shared memory, or on a product without matrix instructions.
"""

import argparse
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from checks.shapes import LLAMA_8B, QWEN3_06B
from rollout.engine.models.decoder import Decoder
from rollout.engine.runner import Runner
from rollout.engine.startup import largest_step
from rollout.kernels import choose_kernels
from rollout.kernels.triton.launch import recording
from rollout.model_spec import read_spec

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # the most for one block
MODELS = [
    QWEN3_06B,
    LLAMA_8B,
    QWEN3_06B | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2},
    LLAMA_8B
    | {"model_type": "qwen2", "head_dim": 64, "num_attention_heads": 14, "num_key_value_heads": 2},
    LLAMA_8B | {"head_dim": 96, "num_key_value_heads": 32},
    LLAMA_8B | {"head_dim": 256, "num_attention_heads": 16},
]
POINTEES = {
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int64: "i64",
}
SHOWN = ("SIZE", "GROUP", "TOKENS", "ROWS", "WORKERS", "HALF", "HEADS", "WIDTH", "VOCABULARY")


@dataclass(frozen=True)
class Specialisation:
    kernel: triton.JITFunction
    signature: tuple
    constants: tuple
    aligned: tuple  # the arguments that are multiples of 16
    options: tuple

    def __str__(self):
        sizes = [f"{name.lower()}={value}" for name, value in self.constants if name in SHOWN]
        types = dict(self.signature)
        sizes += [name for name in ("bias", "key_norm") if types.get(name, "")[:1] == "*"]
        sizes += ["float32"] if types.get("out") == "*fp32" else []
        return " ".join([self.kernel.__name__.removesuffix("_kernel"), *sizes])


def specialise(launch):
    """As Triton does at a launch: by types, by alignment, and by arguments that are None or 1."""
    options = {k: value for k, value in launch.options.items() if k not in launch.kernel.arg_names}
    given = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.options
    signature, constants, aligned = {}, {}, []
    for index, parameter in enumerate(launch.kernel.params):
        value = given[parameter.name]
        is_specialised = isinstance(value, int) and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (is_specialised and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = "*" + POINTEES[value.dtype]
            aligned += [index] * (value.storage_offset() * value.element_size() % 16 == 0)
        else:
            signature[parameter.name] = "i32" if isinstance(value, int) else "fp32"
            aligned += [index] * (is_specialised and value % 16 == 0)
    items = (tuple(each.items()) for each in (signature, constants))
    return Specialisation(launch.kernel, *items, tuple(aligned), tuple(options.items()))


def shipped():
    with recording() as launches:
        for config in MODELS:
            spec = read_spec(config, {}, {"num_hidden_layers": 1, "max_position_embeddings": 512})
            for is_exact in (False, True):
                kernels = choose_kernels("triton", torch.device("meta"), torch.bfloat16, is_exact)
                runner = Runner(Decoder(spec, kernels), None, pages=1)
                # A small and a large decode, and a mixed batch that scores a prompt.
                for tokens, sequences in ((3, 3), (128, 128), (300, 3)):
                    runner.launch(largest_step(tokens, sequences, spec.context_length))
    return sorted(set(map(specialise, launches)), key=str)


def examine(each, chip):
    attributes = {(index,): [["tt.divisibility", 16]] for index in each.aligned}
    source = ASTSource(each.kernel, dict(each.signature), dict(each.constants), attributes)
    compiled = triton.compile(source, GPUTarget("cuda", chip, 32), dict(each.options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    found = re.search(r"tcgen05\.mma|wgmma\.mma|mma\.sync", compiled.asm["ptx"])
    shared = compiled.metadata.shared
    needs_matrix = str(each).startswith(("attend", "matmul", "grouped"))
    faults = {
        "SPILLS": spilled > 0,
        "TOO MUCH SHARED MEMORY": shared > SHARED_BYTES[chip],
        "NO MATRIX INSTRUCTIONS": needs_matrix and not found,
    }
    line = f"sm_{chip:<4}{each!s:50}{registers:9}{spilled:8}{shared:8}  {found[0] if found else ''}"
    return line, [fault for fault, applies in faults.items() if applies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--chips", type=int, nargs="+", choices=SHARED_BYTES, default=list(SHARED_BYTES)
    )
    chips, specialisations, failed = parser.parse_args().chips, shipped(), 0
    jobs = [(each, chip) for chip in chips for each in specialisations]
    print(f"{'chip':7}{'kernel':50}registers spilled  shared  matrix")
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        for line, faults in pool.map(lambda job: examine(*job), jobs):
            print(line, *faults, flush=True)
            failed += bool(faults)
    print(f"{len(jobs)} compiled, {failed} with faults")
    raise SystemExit(failed > 0)


if __name__ == "__main__":
    main()
