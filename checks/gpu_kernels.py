"""The Triton kernels against the reference, and their bits against each other.

Each function yields (whether it passed, what was checked).
"""

import torch

from checks import kernel_cases as cases
from rollout.kernels import choose_kernels


def _compared(what, dtype, ours, expected):
    error = float((ours.float() - expected).abs().max() / expected.abs().max())
    return error < 8 * torch.finfo(dtype).eps, f"{what} in {dtype}: relative error {error:.1e}"


def check_rowwise(device, dtype):
    fast, plain = choose_kernels("triton", device, dtype), choose_kernels("reference", device)
    x, residual, weight = torch.randn(3, 70, 200, device=device).to(dtype)
    yield _compared("activation", dtype, fast.activate(x), plain.activate(x.float()))
    expected = plain.add_norm(x.float(), residual.float(), weight[0].float(), 1e-6)
    yield _compared("norm", dtype, fast.add_norm(x, residual, weight[0], 1e-6), expected)
    case = cases.lora_case(70, 150, 300, dtype)
    yield _compared("LoRA", dtype, cases.run_lora(fast, case), cases.run_lora(plain, case))


def check_gemms(device, dtype, shapes, batches):
    """Each of the `batches`, the largest last, gets another tiling."""
    exact, plain = (
        choose_kernels("triton", device, dtype, True),
        choose_kernels("reference", device),
    )
    for kind, rows, columns in shapes:
        name = {"gated": "gated_linear"}.get(kind, kind)
        x = torch.randn(batches[-1], columns, device=device).to(dtype)
        weight = (torch.randn(rows, columns, device=device) / columns**0.5).to(dtype)
        matrix, bias = cases.as_matrix(exact, weight), []
        if kind != "logits" and columns % 16:
            bias = [torch.randn(rows, device=device).to(dtype)]
        *parts, whole = (getattr(exact, name)(x[:count], matrix, *bias) for count in batches)
        expected = getattr(plain, name)(x[-70:].float(), matrix, *(each.float() for each in bias))
        passed, what = _compared(f"{name} of {rows} x {columns}", dtype, whole[-70:], expected)
        is_equal = all(torch.equal(part, whole[: len(part)]) for part in parts)
        yield (
            passed and is_equal,
            f"{what}, and {'the same' if is_equal else 'other'} bits in every tiling",
        )


def check_experts(device, dtype, hidden, count, inner, batches):
    exact, plain = (
        choose_kernels("triton", device, dtype, True),
        choose_kernels("reference", device),
    )
    case = cases.experts_case(batches[-1], hidden, count, inner, dtype)
    *parts, whole = (cases.run_experts(exact, case, 4, True, slice(n)) for n in batches)
    expected, routes = cases.run_experts(plain, case, 4, True, slice(70))
    yield torch.equal(whole[1][:70], routes), "the routes are the reference's"
    yield _compared("experts", dtype, whole[0][:70], expected)
    is_equal = all(torch.equal(mixed, whole[0][: len(mixed)]) for mixed, _ in parts)
    yield is_equal, "experts give the same bits in every tiling"


def check_attention(device, dtype, size, longest):
    fast, exact = (choose_kernels("triton", device, dtype, is_exact) for is_exact in (False, True))
    plain, window = choose_kernels("reference", device), longest * 3 // 4
    spans = [(longest, longest + 1), (0, 1), (0, 37), (longest - 9, longest), (17, 33)]
    case = cases.attention_case(4, 1, size, spans)
    expected = cases.run_attention(plain, case, window)
    for name, kernels in (("attention", fast), ("exact attention", exact)):
        ours = cases.run_attention(kernels, case, window)
        yield _compared(f"{name}, head size {size},", dtype, ours, expected)


def check_sharing(device, dtype, size, count, longest):
    exact = choose_kernels("triton", device, dtype, is_exact=True)
    family = cases.family_of_sequences(count, longest, seed=0)
    ways = cases.attend_in_every_way(exact, 8, 2, size, *family, longest * 3 // 4)
    alone = ways.pop("alone")
    for name, result in ways.items():
        yield torch.equal(result, alone), f"head size {size} in {dtype}: the same bits {name}"


def check_delta(device, dtype, sizes=(16, 128, 32, 128), length=300):
    """`sizes` are the key heads and their size, and then the value heads and theirs."""
    exact = choose_kernels("triton", device, dtype, is_exact=True)
    case, what = cases.delta_case(*sizes, length, dtype), f"the delta rule with heads of {sizes}"
    expected = cases.run_delta(choose_kernels("reference", device), case, [[(0, length, -1, [0])]])
    ways = cases.delta_in_every_way(exact, case)
    whole = ways.pop("as a prefill")
    yield _compared(what, dtype, whole, expected)
    for name, result in ways.items():
        yield torch.equal(result, whole), f"{what} in {dtype}: a prefill's bits {name}"


def check_sampling(device, vocabulary):
    fast, plain = (choose_kernels(name, device) for name in ("triton", "reference"))
    logits = torch.randn(8, vocabulary, device=device) * 4
    temperatures = torch.rand(8, device=device) + 0.5
    table = fast.log_softmax(logits.clone(), temperatures)
    yield (table - plain.log_softmax(logits, temperatures)).abs().max() < 1e-4, "log-softmax"
    for limits in [(vocabulary, 1, 0), (1, 1, 0), (20, 0.9, 0.01)]:
        chosen = cases.filters(8, *limits, device=device)
        ours, expected = (k.sample(logits.clone(), temperatures, chosen) for k in (fast, plain))
        is_equal = torch.equal(ours.logprobs, table.gather(1, expected.tokens[:, None])[:, 0])
        is_equal &= torch.equal(ours.tokens, expected.tokens)
        yield is_equal, f"draws with top-k, top-p and min-p of {limits}"
