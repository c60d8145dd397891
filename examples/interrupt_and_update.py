"""Sample in groups, interrupt, switch to other weights from disk, and carry on."""

import tempfile
import time

import torch
from safetensors.torch import load_file, save_file

import rollout
from rollout.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a short story about a lighthouse."]
PARAMS = {"temperature": 0.7, "top_p": 0.95}
LENGTH = 96


def save_nudged_weights(folder):
    """Stands in for a training step."""
    weights = load_file(Checkpoint(MODEL).weight_files(allow_pickle=False)[0])
    nudged = {name: w + 0.002 * torch.randn_like(w) for name, w in weights.items()}
    save_file(nudged, f"{folder}/model.safetensors")


with rollout.Engine(model_path=MODEL) as engine, tempfile.TemporaryDirectory() as folder:
    save_nudged_weights(folder)
    began = time.perf_counter()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    running = engine.submit(chats, n=4, max_new_tokens=LENGTH, **PARAMS)
    time.sleep(1)
    print(f"Interrupted {engine.interrupt()} requests.")
    print(f"Now serving version {engine.update_weights(folder)}.\n")

    firsts = running.result()
    rests = [
        engine.submit(
            first.prompt_ids + first.output_ids,
            resumed_tokens=len(first.output_ids),
            sampling_seed=first.sampling_seed,
            max_new_tokens=LENGTH - len(first.output_ids) if first.finish_reason == "abort" else 0,
            **PARAMS,
        )
        for first in firsts
    ]
    tokens = 0
    for first, rest in zip(firsts, rests, strict=True):
        for part in (first, *rest.result()):
            tokens += len(part.output_ids)
            label = f"version {part.weight_version}, {len(part.output_ids):2} tokens"
            print(f"{label}, {part.finish_reason:6} {part.text[:70]!r}")
        print()
    print(f"{tokens / (time.perf_counter() - began):.0f} tokens/s, the update included")
