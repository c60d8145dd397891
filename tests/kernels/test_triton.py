"""Each Triton kernel against the reference, on a GPU or else in Triton's interpreter.

The interpreter gets bfloat16 wrong, so without a GPU that is only compiled.
"""

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from checks import kernel_cases as cases
from checks.kernel_cases import CUTS, as_matrix, attention_case, random_weight, run_attention
from rollout.kernels import choose_kernels
from rollout.kernels.triton import experts, sampling
from rollout.kernels.triton.attention import sharing, softmax
from rollout.kernels.triton.matmul import matmul
from rollout.kernels.triton.sums import add_terms
from rollout.kernels.triton.tiles import AttentionTiling, AttentionTilings, GemmTiling
from tests.support.device import DEVICE, ON_GPU

TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2}
reference = choose_kernels("reference", DEVICE)
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def ordered_dots(monkeypatch):
    """A GPU's `tl.dot` adds in the order of the columns. The interpreter's leaves it to BLAS."""

    def dot(builder, left, right, sums, *_):
        total = sums.data.copy()
        for column, row in zip(left.data.T, right.data, strict=True):
            total += np.outer(column.astype(np.float32), row.astype(np.float32))
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    if not ON_GPU:
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture
def short_splits(monkeypatch):
    """They begin at 0, 32, 64, 96, 128, 192, 256, 384 and so on."""
    monkeypatch.setattr(softmax, "SHORTEST_SPLIT", 32)
    monkeypatch.setattr(softmax, "SPLITS_PER_DOUBLING", 2)

    def use(**decode):
        wide = AttentionTiling(64, 32, 4, 2)
        tilings = AttentionTilings(AttentionTiling(16, 32, 4, 2, **decode), wide, wide)
        monkeypatch.setattr("rollout.kernels.triton.tiles.for_attention", lambda _: tilings)

    use()
    return use


def kernels(dtype=torch.float32, is_exact=False):
    return choose_kernels("triton", DEVICE, dtype, is_exact)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(ours, expected, dtype):
    torch.testing.assert_close(
        ours.float(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype]
    )


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(1, 2, 1), (70, 262, 50), (3, 64, 200), (2, 40, 2100)]
)
def test_gemms(dtype, tokens, rows, columns):
    x, bias = randn(tokens, columns, dtype=dtype), randn(rows, dtype=dtype)
    exact = kernels(dtype, is_exact=True)
    matrix = as_matrix(exact, random_weight(rows, columns, dtype))
    for name in ("linear", "gated_linear"):
        expected = getattr(reference, name)(x.float(), matrix, bias.float())
        assert_close(getattr(exact, name)(x, matrix, bias), expected, dtype)
    logits = exact.logits(x, matrix)
    assert_close(logits, reference.logits(x.float(), matrix), torch.float32)
    assert logits.dtype == torch.float32


@each_dtype
def test_a_gemm_has_the_same_bits_in_every_tiling_and_as_terms(dtype, ordered_dots):
    x, bias = randn(20, 600, dtype=dtype), randn(48, dtype=dtype)
    weight, exact = random_weight(48, 600, dtype).to(DEVICE), kernels(dtype, is_exact=True)
    apart, folding = GemmTiling(16, 32, 64, 4, 2), GemmTiling(32, 64, 32, 4, 2, folds=True)
    terms, whole = (matmul(x, weight, bias, dtype, each, splits=3) for each in (apart, folding))
    assert terms.shape == (3, 20, 48) and torch.equal(add_terms(terms, dtype), whole)

    residual = randn(20, 48, dtype=dtype)
    normed = [exact.add_norm(each, residual.clone(), bias, 1e-5) for each in (terms, whole)]
    assert torch.equal(*normed)
    fused = matmul(x, weight, bias, dtype, apart, is_gated=True)
    assert torch.equal(fused, exact.activate(matmul(x, weight, bias, dtype, folding)))


@each_dtype
def test_a_row_without_an_adapter_keeps_its_bits_in_a_narrow_mlp(dtype, ordered_dots):
    """`linear` splits the columns of such a weight, and the gated GEMM does not."""
    x, exact = randn(3, 2048, dtype=dtype), kernels(dtype, is_exact=True)
    matrix = as_matrix(exact, random_weight(64, 2048, dtype))
    alone = exact.gated_linear(x, matrix)
    beside = exact.gated_linear(x, matrix, adapt=lambda out: out[0].add_(1))
    assert torch.equal(beside[1:], alone[1:]) and not torch.equal(beside[0], alone[0])


@each_dtype
@pytest.mark.parametrize("width", [1, 100, 1500])
def test_norm_and_activation(dtype, width):
    x, residual, weight = (randn(*shape, width, dtype=dtype) for shape in [(3,), (3,), ()])
    twin = residual.float().clone()
    expected = reference.add_norm(x.float(), twin, weight.float(), 1e-5)
    assert_close(kernels(dtype).add_norm(x, residual, weight, 1e-5), expected, dtype)
    assert_close(residual, twin, dtype)
    gate_up = (randn(3, 2 * width) * 5).to(dtype)
    assert_close(kernels(dtype).activate(gate_up), reference.activate(gate_up.float()), dtype)


MIXED = [(70, 71), (0, 37), (90, 91), (17, 33), (0, 1)]
DECODES = [(0, 1), (63, 64), (64, 65), (150, 151)]


@pytest.mark.parametrize("spans", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "dtype", "is_exact", "softcap"),
    [
        (2, 2, 64, 10**6, torch.float32, False, 0.0),
        (9, 3, 96, 20, torch.float32, False, 0.0),
        (7, 1, 128, 1, torch.float32, True, 0.0),
        (4, 2, 256, 70, torch.float16, False, 0.0),
        (20, 1, 24, 10**6, torch.float16, True, 2.0),
    ],
)
@pytest.mark.slow
def test_rotary_and_attention(
    spans, heads, kv_heads, size, window, dtype, is_exact, softcap, short_splits
):
    case = attention_case(heads, kv_heads, size, spans)
    ours = run_attention(kernels(dtype, is_exact), case, window, softcap=softcap)
    assert_close(ours, run_attention(reference, case, window, softcap=softcap), dtype)


@pytest.mark.parametrize("window", [300, 10**6])
def test_a_long_decode_with_the_real_splits(window):
    case = attention_case(2, 1, 16, [(8800, 8801)])  # beyond where they begin to grow
    cached = run_attention(reference, case, window)
    assert_close(run_attention(kernels(), case, window, writer=reference), cached, torch.float32)


@pytest.mark.parametrize(
    ("seed", "heads", "window", "dtype", "swaps"),
    [
        (0, 4, 10**6, torch.float32, False),
        (1, 3, 75, torch.float32, False),
        (2, 1, 10**6, torch.float16, True),
    ],
)
@pytest.mark.slow
def test_attention_has_the_same_bits_whoever_shares_its_pages(
    seed, heads, window, dtype, swaps, ordered_dots, short_splits
):
    short_splits(swaps=swaps)
    case = (heads, 1, 16, *cases.family_of_sequences(7, 200, seed), window)
    ways = cases.attend_in_every_way(kernels(dtype, is_exact=True), *case)
    assert_close(ways["alone"], cases.attend_in_every_way(reference, *case)["alone"], dtype)
    assert [name for name, result in ways.items() if not torch.equal(result, ways["alone"])] == []


def test_shared_pages_are_read_once_for_each_tile(short_splits):
    """Two groups of 6 come mixed up. Each has 64 tokens in common, and its samples 6 more each."""
    plan = [
        cases.Chunk([0], 69, slot, [*range(slot % 2 * 4, slot % 2 * 4 + 4), 8 + slot])
        for slot in range(12)
    ]
    batch = cases.BatchBuilder(DEVICE, 0).build(plan)
    assert sharing.find_tiles(batch, per_tile=8).counts.tolist() == [2 * 2, 12]
    assert sharing.find_tiles(batch, per_tile=4).counts.tolist() == [2 * 2 * 2, 12]


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        pytest.param((1, 12, 2, 20), torch.float32, marks=pytest.mark.slow),
        ((2, 24, 2, 8), torch.float16),
    ],
    ids=str,
)
def test_the_delta_rule_has_the_same_bits_however_a_sequence_is_split(sizes, dtype, ordered_dots):
    case = cases.delta_case(*sizes, length=43, dtype=dtype)
    ways = cases.delta_in_every_way(kernels(dtype), case)
    whole = ways["as a prefill"]
    assert_close(whole, cases.run_delta(reference, case, [[(0, 43, -1, [0])]]), dtype)
    assert [name for name, result in ways.items() if not torch.equal(result, whole)] == []


@each_dtype
@pytest.mark.parametrize(("tokens", "count", "per_token"), [(1, 6, 3), (45, 3, 2), (9, 40, 4)])
def test_experts(dtype, tokens, count, per_token, monkeypatch):
    monkeypatch.setattr(experts, "GROUPING_BLOCK", 32)
    case, normalises = cases.experts_case(tokens, 50, count, 20, dtype), tokens > 1
    mixed, chosen = cases.run_experts(kernels(dtype), case, per_token, normalises)
    expected, routes = cases.run_experts(reference, case, per_token, normalises)
    assert torch.equal(chosen, routes)
    assert_close(mixed, expected, dtype)


def test_a_token_that_is_not_finite_harms_no_other(ordered_dots):
    case, exact = cases.experts_case(5, 50, 6, 20, torch.float32), kernels(is_exact=True)
    alone, _ = cases.run_experts(exact, case, 3, True, tokens=slice(1, None))
    case.x[0] = torch.nan
    mixed, chosen = cases.run_experts(exact, case, 3, True)
    assert mixed[0].isnan().all() and chosen[0].tolist() == [0, 1, 2]
    assert torch.equal(mixed[1:], alone)


@each_dtype
def test_each_token_gets_its_own_adapter(dtype, ordered_dots):
    case = cases.lora_case(37, 150, 300, dtype)
    ours = cases.run_lora(kernels(dtype), case)
    assert_close(ours, cases.run_lora(reference, case), dtype)
    assert torch.equal(ours[3:4], cases.run_lora(kernels(dtype), case, slice(3, 4)))
    assert torch.equal((ours == case.out).all(1), case.chosen >= 2)


@pytest.mark.parametrize("vocabulary", [5, 300, 9001])
def test_log_softmax(vocabulary):
    logits, temperatures = randn(4, vocabulary) * 5, torch.tensor([1, 0.6, 1.5, 0.05]).to(DEVICE)
    logits[:, 3] = logits[0, 4096:8192] = -torch.inf  # a whole block may be masked
    expected = reference.log_softmax(logits, temperatures)
    torch.testing.assert_close(
        kernels().log_softmax(logits, temperatures), expected, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), CUTS)
def test_sampling_keeps_the_same_tokens_and_draws_the_same(top_k, top_p, min_p, monkeypatch):
    monkeypatch.setattr(sampling, "LARGEST_BLOCK", 128)
    logits = (randn(8, 301) * 2).round(decimals=1)  # with many ties
    temperatures = torch.linspace(1, 2, 8, device=DEVICE)
    chosen = cases.filters(8, top_k, top_p, min_p, DEVICE)
    chosen.uniform[:2] = torch.tensor([0, 1 - 1e-12], dtype=torch.float64)
    ours, expected = (
        each.sample(logits.clone(), temperatures, chosen) for each in (kernels(), reference)
    )
    table = kernels().log_softmax(logits.clone(), temperatures)
    kept = reference.log_softmax(logits, temperatures) >= expected.thresholds[:, None]
    assert torch.equal(table >= ours.thresholds[:, None], kept)
    assert torch.equal(ours.tokens, expected.tokens)
    assert torch.equal(ours.logprobs, table.gather(1, ours.tokens[:, None])[:, 0])


@pytest.mark.parametrize("cuts", [(300, 1, 0), (1, 1, 0), (5, 0.5, 0.1)])
def test_rows_that_are_not_finite_still_draw_a_real_token(cuts):
    logits = randn(4, 300)
    logits[0], logits[1], logits[2, 7], logits[3, 7] = torch.nan, -torch.inf, torch.inf, torch.nan
    drawn = kernels().sample(logits, logits.new_ones(4), cases.filters(4, *cuts, DEVICE))
    assert all(0 <= token < 300 for token in drawn.tokens.tolist())
    assert drawn.logprobs.isnan().all()
