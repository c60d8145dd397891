"""A whole engine on random weights: exactness, graphs, adapters, drafts, an update and a release.

Each function yields (whether it passed, what was checked).
"""

import time
from typing import get_args

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checks.driver import free_memory, random_prompts, start_engine
from rollout.models.names import HEAD, canonical
from rollout.protocol.messages import MemoryTag
from rollout.runtime import cuda
from trainer_bridge import Batch, Policy

ALL_MEMORY = list(get_args(MemoryTag))
FLOAT32_TOLERANCE = 1e-3  # of a log-probability


def check_release(config, device, tokens=4096):
    """With nothing else on the GPU: torch keeps a block of memory while any tensor is in it."""
    settings = {"max_total_tokens": tokens, "cuda_graph_max_bs": 4, "weight_staging": "device"}
    driver, prompts = start_engine(config, **settings), [[1, 2, 3]]
    model, old = driver.model, {name: weight.cpu() for name, weight in driver.weights()}
    new = {name: weight.flip(-1) for name, weight in old.items()}
    driver.update(new.items())
    expected, graphs = driver.generate(prompts, 4), []
    driver.update(old.items())
    before = driver.generate(prompts, 4)
    # A release alone, then with a push, and then alone again, which must come back with that push.
    for weights, samples in [(None, before), (new, expected), (None, expected)]:
        free_memory()
        free, began = cuda.free_bytes(device), time.perf_counter()
        driver.core.release(["weights", "kv_cache"])
        if free is not None:
            freed = cuda.free_bytes(device) - free
            due = 2 * model.weights.own_bytes + tokens * model.cache_bytes_per_token
            yield freed > 0.95 * due, f"a release frees {freed / 1e6:.0f} of {due / 1e6:.0f} MB"
        if weights:
            driver.update(weights.items())
        driver.core.restore(["weights", "kv_cache"])
        seconds = time.perf_counter() - began
        graphs.append(driver.runner._graphs)
        is_equal = driver.generate(prompts, 4) == samples and before != expected
        yield is_equal, f"a release{', a push' * bool(weights)} and a resume take {seconds:.2f} s"
    yield graphs[0] is graphs[1] is graphs[2] is not None, "the graphs outlast a release"


@torch.no_grad()
def in_transformers(config, weights, device, dtype=torch.float32):
    with device:
        oracle = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=dtype, attn_implementation="eager"
        ).eval()
    for item in oracle.state_dict().items():
        for name, piece in canonical(*item, keeps_fused=config["model_type"] == "gpt_oss"):
            if name != HEAD or not oracle.config.tie_word_embeddings:
                piece.copy_(weights[name])
    return oracle


def _policy_is_equal(config, weights, prompts, samples, device):
    """With gradients, so that the backward pass runs too."""
    model = in_transformers(config, weights, device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, config["dtype"]))
    rows = [torch.tensor(p + [t.id for t in own]) for p, own in zip(prompts, samples, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True).to(device)
    after = torch.arange(ids.shape[1]) - torch.tensor(list(map(len, prompts)))[:, None]
    mask = ((after >= 0) & (after < len(samples[0]))).to(device)
    found = Policy(model)(Batch(ids, ids, mask, *[ids] * 5, [], 0, [], {})).logprobs[mask]
    found.sum().backward()
    expected = [token.logprob for own in samples for token in own]
    return found.tolist() == expected and all(x.grad.isfinite().all() for x in model.parameters())


@torch.no_grad()
def _logprobs_by(model, prompts, samples):
    """[sampled tokens], by a model of transformers."""
    found = []
    for prompt, tokens in zip(prompts, samples, strict=True):
        ids = [token.id for token in tokens]
        logits = model(torch.tensor([prompt + ids], device=model.device)).logits[0]
        found.append(logits[len(prompt) - 1 : -1].float().log_softmax(-1)[range(len(ids)), ids])
    return torch.cat(found).cpu()


def _logprobs_in(samples):
    return torch.tensor([token.logprob for own in samples for token in own])


def check_accuracy(config, device, lengths, new_tokens):
    """The oracle is transformers in float32.

    In 16 bits, rounding flips routes, and how far that moves a token depends on the model. So the
    engine must match in float32, and in 16 bits be about as near as transformers is in that dtype.
    """
    prompts, pool = random_prompts(lengths, config["vocab_size"]), 8 * (sum(lengths) + 32)
    small = {"max_total_tokens": pool, "cuda_graph_max_bs": 8}
    samples = {}
    for mode in ("exact", "inexact"):
        driver = start_engine(config, **small, disable_deterministic_inference=mode == "inexact")
        samples[mode] = driver.generate(prompts, new_tokens)
    weights = dict(driver.weights())
    oracle = in_transformers(config, weights, device)
    narrow = in_transformers(config, weights, device, getattr(torch, config["dtype"]))
    for mode, own in samples.items():
        expected = _logprobs_by(oracle, prompts, own)
        ours = (_logprobs_in(own) - expected).abs()
        theirs = (_logprobs_by(narrow, prompts, own) - expected).abs()
        yield (
            bool(ours.mean() < 1.5 * theirs.mean() and ours.max() < 3 * theirs.max()),
            f"{mode} {config['dtype']}: a mean gap of {ours.mean():.1e} and at most "
            f"{ours.max():.1e}, where transformers has {theirs.mean():.1e} and {theirs.max():.1e}",
        )
    driver = start_engine(config | {"dtype": "float32"}, **small)
    driver.update(weights.items())
    own = driver.generate(prompts, new_tokens)
    gap = float((_logprobs_in(own) - _logprobs_by(oracle, prompts, own)).abs().max())
    yield gap < FLOAT32_TOLERANCE, f"float32: a gap of at most {gap:.1e}"


def check_engine(config, device, lengths, new_tokens):
    prompts = random_prompts(lengths, config["vocab_size"])
    prompts.append(prompts[-1][:-1])  # so that two share pages
    small = {"max_total_tokens": 8 * (sum(lengths) + 32), "cuda_graph_max_bs": 8}
    plain = dict.fromkeys(
        ["disable_cuda_graph", "disable_overlap_schedule", "disable_radix_cache"], True
    )
    eager = start_engine(config, **small, **plain)
    alone = [eager.generate([prompt], new_tokens)[0] for prompt in prompts]
    yield eager.generate(prompts, new_tokens) == alone, "exact: batched equals alone"
    resumed = [p + [t.id for t in own[:-1]] for p, own in zip(prompts, alone, strict=True)]
    last = [own[-1:] for own in alone]
    yield eager.generate(resumed, 1, seeds=map(len, prompts)) == last, "exact: resumed equals whole"
    graphs = start_engine(config, **small, chunked_prefill_size=max(lengths) // 3)
    yield graphs.generate(prompts, new_tokens) == alone, "exact: graphs and overlap equal eager"
    yield graphs.generate(prompts, new_tokens) == alone, "exact: cached equals computed"

    if device.type == "cuda":
        is_equal = _policy_is_equal(config, dict(eager.weights()), prompts, alone, device)
        yield is_equal, "exact: Policy's gap is 0"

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

    new = {name: weight.flip(-1) for name, weight in eager.weights()}
    eager.update(new.items())
    graphs.update(new.items())
    expected = eager.generate(prompts, new_tokens)
    yield graphs.generate(prompts, new_tokens) == expected != alone, "graphs follow an update"
    graphs.core.release(ALL_MEMORY)
    graphs.core.restore(ALL_MEMORY)
    yield graphs.generate(prompts, new_tokens) == expected, "the same after release and resume"
