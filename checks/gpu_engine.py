"""A whole engine on random weights: exactness, graphs, adapters, drafts, an update and a release.

Each function yields (whether it passed, what was checked).
"""

from typing import get_args

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checks.driver import free_memory, random_prompts, start_engine
from rollout.models.names import canonical
from rollout.protocol.messages import MemoryTag

ALL_MEMORY = list(get_args(MemoryTag))


def check_release(config, tokens=4096):
    """With nothing else on the GPU: torch keeps a block of memory while any tensor is in it."""
    driver = start_engine(config, max_total_tokens=tokens, cuda_graph_max_bs=4)
    driver.generate([[1, 2, 3]], 4)
    free_memory()
    held, model = torch.cuda.memory_reserved(), driver.model
    driver.core.release(ALL_MEMORY)
    freed = held - torch.cuda.memory_reserved()
    due = 2 * model.weights.own_bytes + tokens * model.cache_bytes_per_token
    yield freed > 0.95 * due, f"a release frees {freed / 1e6:.0f} MB ({due / 1e6:.0f} are due)"


@torch.no_grad()
def gap_to_transformers(config, weights, prompts, samples, device):
    with device:
        oracle = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=torch.float32
        )
    for fused_name, parameter in oracle.named_parameters():
        for name, piece in canonical(fused_name, parameter):
            piece.copy_(weights[name])
    gaps = []
    for prompt, tokens in zip(prompts, samples, strict=True):
        ids = [token.id for token in tokens]
        logits = oracle(torch.tensor([prompt + ids], device=device)).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
        gaps += [abs(token.logprob - value) for token, value in zip(tokens, expected, strict=True)]
    return max(gaps)


def check_engine(config, device, lengths, new_tokens):
    prompts = random_prompts(lengths, config["vocab_size"])
    prompts.append(prompts[-1][:-1])  # so that two share pages
    small = {"max_total_tokens": 8 * (sum(lengths) + 32), "cuda_graph_max_bs": 8}
    exact = small | {"enable_deterministic_inference": True}
    plain = dict.fromkeys(
        ["disable_cuda_graph", "disable_overlap_schedule", "disable_radix_cache"], True
    )
    eager = start_engine(config, **exact, **plain)
    alone = [eager.generate([prompt], new_tokens)[0] for prompt in prompts]
    yield eager.generate(prompts, new_tokens) == alone, "exact: batched equals alone"
    resumed = [p + [t.id for t in own[:-1]] for p, own in zip(prompts, alone, strict=True)]
    last = [own[-1:] for own in alone]
    yield eager.generate(resumed, 1, seeds=map(len, prompts)) == last, "exact: resumed equals whole"
    graphs = start_engine(config, **exact, chunked_prefill_size=max(lengths) // 3)
    yield graphs.generate(prompts, new_tokens) == alone, "exact: graphs and overlap equal eager"
    yield graphs.generate(prompts, new_tokens) == alone, "exact: cached equals computed"

    results = []
    for driver in (eager, graphs):
        first, second = (driver.load_adapter(rank=8, seed=seed) for seed in (1, 2))
        mixes = ([first, None, second, None], [None, second, None, first])
        results.append([driver.generate(prompts, new_tokens, mix) for mix in mixes])
    yield results[0] == results[1], "exact: graphs with adapters equal eager"
    is_unchanged = [own == base for own, base in zip(results[1][0], alone, strict=True)]
    yield (
        is_unchanged == [False, True, False, True],
        "exact: adapters change only their own samples",
    )

    old = dict(eager.weights())
    new = {name: weight.flip(-1) for name, weight in old.items()}
    eager.update(new.items())
    graphs.update(new.items())
    expected = eager.generate(prompts, new_tokens)
    yield graphs.generate(prompts, new_tokens) == expected != alone, "graphs follow an update"
    graphs.core.release(ALL_MEMORY)
    graphs.core.restore(ALL_MEMORY)
    yield graphs.generate(prompts, new_tokens) == expected, "the same after release and resume"

    # The sampler is allowed the rounding of its 16-bit activations. Other weights are far beyond.
    samples = start_engine(config, **small).generate(prompts, new_tokens)
    near, far = (gap_to_transformers(config, each, prompts, samples, device) for each in (old, new))
    yield (
        near < far / 10,
        f"default kernels: {near:.1e} from transformers ({far:.1e} on other weights)",
    )
