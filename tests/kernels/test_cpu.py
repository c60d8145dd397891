"""Each CPU kernel against the reference, on sizes that are no multiple of a vector."""

import os
import subprocess
import sys

import pytest
import torch

from checks.kernel_cases import (
    CUTS,
    attend_in_every_way,
    attention_case,
    delta_case,
    delta_in_every_way,
    family_of_sequences,
    filters,
    latent_case,
    run_attention,
    run_delta,
    run_latents,
)
from rollout.engine.execution.batch import BatchBuilder
from rollout.engine.scheduling.plan import Chunk
from rollout.kernels import choose_kernels
from rollout.kernels.cpu.sharing import STRETCH, find_reads
from rollout.kernels.cpu.vector import MULTIPLIES_PAIRS, PANEL

CPU = torch.device("cpu")
fast, reference = choose_kernels("cpu", CPU), choose_kernels("reference", CPU)
paired = choose_kernels("cpu", CPU, prefers_bfloat16=True)
needs_pairs = pytest.mark.skipif(not MULTIPLIES_PAIRS, reason="it needs AMD's AVX-512 BF16")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def packed(kernels, weight):
    matrix = kernels.new_matrix(*weight.shape, weight.dtype)
    for start in (len(weight) // 3, 0):  # in two parts, as fused projections arrive
        kernels.write_rows(matrix, start, weight[start : None if start else len(weight) // 3 + 1])
    return matrix


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (37, 50), (128, 64), (301, 2100)])
def test_linear(dtype, rows, columns):
    weight, bias = (torch.randn(rows, columns) / columns**0.5).to(dtype), torch.randn(rows)
    x, matrix = torch.randn(61, columns), packed(fast, weight)
    whole = fast.linear(x, matrix, bias)
    expected = reference.linear(x, packed(reference, weight), bias)
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=1e-5)
    for count in range(1, 14):
        assert torch.equal(fast.linear(x[5 : 5 + count], matrix, bias), whole[5 : 5 + count])
    assert torch.equal(fast.take_rows(matrix, torch.arange(rows)), weight.float())


@needs_pairs
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (37, 51), (301, 2100)])
def test_a_gemm_in_bfloat16_rounds_only_its_activations(rows, columns):
    weight, x = (torch.randn(rows, columns) / columns**0.5).bfloat16(), torch.randn(61, columns)
    whole = paired.linear(x, matrix := packed(paired, weight))
    expected = x.bfloat16().double() @ weight.double().T
    torch.testing.assert_close(whole.double(), expected, atol=2e-5, rtol=1e-5)
    for count in range(1, 18):
        assert torch.equal(paired.linear(x[5 : 5 + count], matrix), whole[5 : 5 + count])


def test_a_row_that_is_not_finite_harms_no_other():
    x, weight = torch.randn(3, 21), torch.randn(5, 21).bfloat16()
    x[1] = torch.nan
    for kernels in (fast, paired):
        found = kernels.linear(x, packed(kernels, weight))
        assert found.isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("width", [1, 15, 64, 100])
def test_norm_and_activation(width):
    x, weight, residual = torch.randn(5, width), torch.randn(width), torch.randn(5, width)
    twin = residual.clone()
    expected = reference.add_norm(x, twin, weight, 1e-5)
    torch.testing.assert_close(fast.add_norm(x, residual, weight, 1e-5), expected)
    assert torch.equal(residual, twin)
    gate_up = torch.randn(5, 2 * width) * torch.tensor([[0.1], [1], [10], [100], [1000]])
    torch.testing.assert_close(fast.activate(gate_up), reference.activate(gate_up))


@pytest.mark.parametrize("window", [1, 7, 40, 10**6])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 4, 8), (9, 3, 64), (7, 1, 24)])
def test_rotary_and_attention(heads, kv_heads, size, window):
    case = attention_case(heads, kv_heads, size, spans=[(0, 50), (99, 100), (17, 33), (0, 1)])
    expected = run_attention(reference, case, window)
    torch.testing.assert_close(run_attention(fast, case, window), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("window", [37, 10**6])
@pytest.mark.parametrize(("count", "heads", "size"), [(2, 9, 64), (9, 3, 24), (64, 21, 16)])
@pytest.mark.parametrize("seed", range(3))
def test_sharing_pages_changes_no_bit(count, heads, size, window, seed):
    family, pages = family_of_sequences(count, 700, seed)
    ways = attend_in_every_way(fast, heads, 3, size, family, pages, window)
    assert [name for name, each in ways.items() if not torch.equal(each, ways["alone"])] == []


@needs_pairs
@pytest.mark.parametrize("window", [1, 7, 40, 10**6])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 4, 8), (9, 3, 64), (7, 1, 24)])
def test_attention_in_bfloat16(heads, kv_heads, size, window):
    case = attention_case(heads, kv_heads, size, spans=[(0, 50), (98, 99), (17, 33), (0, 1)])
    errors = (run_attention(paired, case, window) - run_attention(reference, case, window)).abs()
    assert errors.mean() < 2**-8 and errors.max() < 2**-4
    family, pages = family_of_sequences(9, 300, seed=size)
    ways = attend_in_every_way(paired, heads, kv_heads, size, family, pages, window)
    assert [name for name, each in ways.items() if not torch.equal(each, ways["alone"])] == []


def test_pages_that_several_sequences_hold_are_read_once_at_every_depth():
    system, questions = list(range(4)), [list(range(4, 10)), list(range(10, 16))]
    plan = [
        Chunk([0], 12 * 16 - 1, slot, [*system, *questions[slot % 2], 16 + 2 * slot, 17 + 2 * slot])
        for slot in range(8)
    ]
    reads = find_reads(BatchBuilder(CPU, 0).build(plan), 10**6, 3, kv_heads=2, workers=2).reads
    assert len(reads) * STRETCH == (4 + 2 * 6 + 8 * 2) * 16
    assert set(reads[:, :2].flatten()) == set(range(32))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_16_bit_kv_is_float32_kv_rounded(dtype):
    narrow = choose_kernels("cpu", CPU, cache_dtype=dtype)
    batch = BatchBuilder(CPU, 0).build([Chunk([0] * 40, 0, 0, [2, 0, 1])])
    qkv, rope_table = torch.randn(40, 8, 24), torch.randn(40, 24)
    ours, wide = narrow.new_cache(3, 2, 24), fast.new_cache(3, 2, 24)
    queries = narrow.rotate_and_cache(qkv.clone(), rope_table, None, ours, batch)
    fast.rotate_and_cache(qkv, rope_table, None, wide, batch)
    for short, long in ((ours.keys, wide.keys), (ours.values, wide.values)):
        assert torch.equal(short, long.to(dtype)) and short.any()
        long.copy_(short)
    assert torch.equal(
        narrow.attend(queries, ours, batch, 99), fast.attend(queries, wide, batch, 99)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "rank", "rope_dim"), [(3, 21, 6), (16, 512, 64)])
def test_attention_to_latents(heads, rank, rope_dim, dtype):
    case = latent_case(heads, rank, rope_dim, length=75)
    kernels = choose_kernels("cpu", CPU, cache_dtype=dtype)
    whole, _ = run_latents(kernels, case)
    torch.testing.assert_close(whole, run_latents(reference, case)[0], atol=2e-5, rtol=1e-4)
    for cuts in (range(1, 75), [7, 32, 33, 60]):
        assert torch.equal(run_latents(kernels, case, cuts)[0], whole)


@pytest.mark.parametrize("kernels", [fast, reference], ids=lambda kernels: kernels.name)
def test_a_latent_is_stored_once(kernels):
    cache = kernels.new_latent_cache(3, 512, 64)
    assert cache.keys.nbytes + cache.values.nbytes == 3 * 16 * (512 + 64) * 4


@pytest.mark.parametrize("sizes", [(2, 12, 4, 20), (3, 33, 3, 7), (1, 128, 4, 128)], ids=str)
def test_the_delta_rule_has_the_same_bits_however_a_sequence_is_split(sizes):
    case = delta_case(*sizes, length=300)
    ways = delta_in_every_way(fast, case)
    whole, expected = ways["as a prefill"], run_delta(reference, case, [[(0, 300, -1, [0])]])
    torch.testing.assert_close(whole, expected, atol=2e-6, rtol=1e-5)
    assert [name for name, each in ways.items() if not torch.equal(each, whole)] == []


@pytest.mark.parametrize("vocabulary", [5, 300, 49157])
def test_log_softmax(vocabulary):
    logits, temperatures = torch.randn(4, vocabulary) * 5, torch.tensor([1, 0.6, 1.5, 0.05])
    logits[:, 3] = -torch.inf
    expected = reference.log_softmax(logits, temperatures)
    ours = fast.log_softmax(logits, temperatures)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), CUTS)
def test_sampling_keeps_the_same_tokens_and_draws_the_same(top_k, top_p, min_p):
    logprobs = (torch.randn(200, 301) * 2).round(decimals=1).log_softmax(-1)  # with many ties
    chosen = filters(200, top_k, top_p, min_p)
    (tokens, floors), (expected, cuts) = (k.draw(logprobs, chosen) for k in (fast, reference))
    assert torch.equal(logprobs >= floors[:, None], logprobs >= cuts[:, None])
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize("spread", [0, 0.01, 3, 60])
def test_filters_cut_a_large_vocabulary_however_flat_or_steep(spread):
    logprobs = (torch.randn(8, 20011) * spread).log_softmax(-1)
    logprobs[1, ::3] = -torch.inf
    ordered = logprobs.sort(descending=True).values
    for top_k in (2, 999, 20000):
        floors = fast.draw(logprobs, filters(8, top_k, 1, 0))[1]
        assert torch.equal(floors, ordered[:, top_k - 1])
    floors = fast.draw(logprobs, filters(8, 20011, 0.9, 0))[1][:, None]
    shares = logprobs.double().softmax(1)
    assert ((shares * (logprobs >= floors)).sum(1) > 0.9 - 1e-6).all()
    assert ((shares * (logprobs > floors)).sum(1) < 0.9 + 1e-6).all()


def test_a_cut_keeps_the_sampled_token_and_lists_what_fits():
    logprobs, tokens = torch.randn(4, 301), torch.tensor([0, 300, 7, 9])
    lowest, twin = torch.tensor([torch.inf, 2, 1.5, -1]), logprobs.clone()
    ours, theirs = fast.cut(logprobs, lowest, tokens, 40), reference.cut(twin, lowest, tokens, 40)
    assert torch.equal(logprobs, twin) and torch.equal(ours.counts, theirs.counts)
    assert ours.counts[0] == 1 and ours.counts[2] <= 40 < ours.counts[3]
    for row, count in enumerate(ours.counts[:3]):
        assert ours.ids[row, :count].tolist() == sorted(theirs.ids[row, :count].tolist())


def test_draws_follow_the_distribution():
    probabilities, rows = torch.tensor([0.5, 0.0, 0.3, 0.15, 0.05]), 20000
    tokens, _ = fast.draw(probabilities.log().repeat(rows, 1), filters(rows, 5, 1, 0))
    assert (tokens.bincount() / rows - probabilities).abs().max() < 0.012
    assert 1 not in tokens


@pytest.mark.skipif(PANEL == 16, reason="this machine has that width, so the other tests use it")
@pytest.mark.slow
def test_the_narrower_vector_width():
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    chosen = "test_linear and dtype0 or rotary_and_attention or sharing_pages or read_once"
    chosen += " or latents or delta_rule"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    result = subprocess.run(command, env=os.environ | narrow, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
