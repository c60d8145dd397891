"""Each Triton kernel against the reference, under the interpreter.

The interpreter gets bfloat16 wrong, so that is only compiled here, and run by `make gpu-check`.
"""

import pytest
import torch

from rollout.kernels import choose_kernels
from rollout.kernels.interface import Matrix
from rollout.kernels.triton import attention, sampling
from tests.kernels.cases import CUTS, attention_case, filters, run_attention
from tests.support.device import cpu_only

pytestmark = cpu_only

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2}
reference = choose_kernels("reference", CPU)
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def kernels(dtype=torch.float32, is_exact=False):
    return choose_kernels("triton", CPU, dtype, is_exact)


def assert_close(ours, expected, dtype):
    torch.testing.assert_close(
        ours.float(), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype]
    )


@each_dtype
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 1, 1), (70, 131, 50), (3, 64, 200)])
def test_matmul(dtype, tokens, rows, columns):
    x, bias = torch.randn(tokens, columns).to(dtype), torch.randn(rows).to(dtype)
    matrix = Matrix((torch.randn(rows, columns) / columns**0.5).to(dtype), rows, columns)
    exact = kernels(dtype, is_exact=True)
    assert_close(
        exact.linear(x, matrix, bias), reference.linear(x.float(), matrix, bias.float()), dtype
    )
    assert_close(
        logits := exact.logits(x, matrix), reference.logits(x.float(), matrix), torch.float32
    )
    assert logits.dtype == torch.float32


@each_dtype
@pytest.mark.parametrize("width", [1, 100, 1500])
def test_norm_and_activation(dtype, width):
    x, residual, weight = (torch.randn(*s, width).to(dtype) for s in [(3,), (3,), ()])
    twin = residual.float().clone()
    expected = reference.add_norm(x.float(), twin, weight.float(), 1e-5)
    assert_close(kernels(dtype).add_norm(x, residual, weight, 1e-5), expected, dtype)
    assert_close(residual, twin, dtype)
    gate_up = (torch.randn(3, 2 * width) * 5).to(dtype)
    assert_close(kernels(dtype).gated_silu(gate_up), reference.gated_silu(gate_up.float()), dtype)


MIXED = [(0, 37), (70, 71), (17, 33), (0, 1)]
DECODES = [(0, 1), (63, 64), (64, 65), (150, 151)]


@pytest.mark.parametrize("spans", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "dtype", "is_exact"),
    [
        (2, 2, 64, 10**6, torch.float32, False),
        (9, 3, 96, 20, torch.float32, False),
        (7, 1, 128, 1, torch.float32, True),
        (4, 2, 256, 70, torch.float16, False),
        (20, 1, 24, 10**6, torch.float16, False),
    ],
)
def test_rotary_and_attention(spans, heads, kv_heads, size, window, dtype, is_exact, monkeypatch):
    def small_splits(
        *batch, choose=attention.choose_tiling
    ):  # short sequences go round the workers
        tiling = choose(*batch)
        return tiling._replace(keys=32, split=64, workers=min(tiling.workers, 2))

    monkeypatch.setattr(attention, "choose_tiling", small_splits)
    case = attention_case(heads, kv_heads, size, spans)
    ours = run_attention(kernels(dtype, is_exact), case, window)
    assert_close(ours, run_attention(reference, case, window), dtype)


@pytest.mark.parametrize("window", [300, 10**6])
def test_a_long_decode_with_the_real_splits(window):
    case = attention_case(2, 1, 16, [(4400, 4401)])
    cached = run_attention(reference, case, window)
    assert_close(run_attention(kernels(), case, window, writer=reference), cached, torch.float32)


@pytest.mark.parametrize("vocabulary", [5, 300, 9001])
def test_log_softmax(vocabulary):
    logits, temperatures = torch.randn(4, vocabulary) * 5, torch.tensor([1, 0.6, 1.5, 0.05])
    logits[:, 3] = -torch.inf
    expected = reference.log_softmax(logits, temperatures)
    torch.testing.assert_close(
        kernels().log_softmax(logits, temperatures), expected, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), CUTS)
def test_sampling_keeps_the_same_tokens_and_draws_the_same(top_k, top_p, min_p, monkeypatch):
    monkeypatch.setattr(sampling, "LARGEST_BLOCK", 128)
    logprobs = (torch.randn(8, 301) * 2).round(decimals=1).log_softmax(-1)  # with many ties
    chosen = filters(8, top_k, top_p, min_p)
    chosen.uniform[:2] = torch.tensor([0, 1 - 1e-12], dtype=torch.float64)
    (tokens, floors), (expected, cuts) = (
        k.sample(logprobs, chosen) for k in (kernels(), reference)
    )
    assert torch.equal(logprobs >= floors[:, None], logprobs >= cuts[:, None])
    assert torch.equal(tokens, expected)


def test_rows_that_are_not_finite_still_draw_a_real_token():
    tokens, _ = kernels().sample(torch.full((1, 300), torch.nan), filters(1, 5, 0.5, 0.1))
    assert 0 <= tokens.item() < 300
