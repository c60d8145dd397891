"""Quantised checkpoints against their formats' own libraries, bit for bit."""

import pytest
import torch
from safetensors.torch import save_file

from checks.releases.facts import CONFIGS
from checks.releases.folders import write_release, write_weights
from checks.releases.formats import quantise
from rollout.checkpoint import quantised
from rollout.checkpoint.tensors import StoredTensor, in_full
from rollout.errors import InvalidInput
from rollout.models.config.quantisation import pop_quantisation
from tests.support.local import Local
from tests.support.parity import update
from tests.support.server import Server
from trainer_bridge import RolloutClient, WeightSync


def compressed(stored_as, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    fields = {"format": stored_as, "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors"} | fields


def compressed_fp8(**weights):
    return compressed("float-quantized", type="float", num_bits=8, **weights)


def compressed_int4(**weights):
    return compressed("pack-quantized", type="int", num_bits=4, **weights)


FP8, MXFP4, INT4 = (
    CONFIGS[name]["quantization_config"]
    for name in ("DeepSeek-R1", "gpt-oss-20b", "Kimi-K2-Thinking")
)
MATRIX, FUSED = ("a.weight", (300, 288)), ("a.experts.down_proj", (3, 160, 260))
CASES = {
    "fp8 blocks": (FP8, *MATRIX),
    "fp8 oblong blocks": (FP8 | {"weight_block_size": [32, 64]}, *MATRIX),
    "fp8 powers of two": (FP8 | {"scale_fmt": "ue8m0"}, *MATRIX),
    "fp8 fused experts": (FP8, *FUSED),
    "fp8 one scale": (FP8 | {"weight_block_size": None, "activation_scheme": "static"}, *MATRIX),
    "mxfp4": (MXFP4, *FUSED),
    "compressed fp8 tensor": (compressed_fp8(strategy="tensor"), *MATRIX),
    "compressed fp8 channels": (compressed_fp8(strategy="channel"), *MATRIX),
    "compressed fp8 blocks": (compressed_fp8(strategy="block", block_structure=[16, 128]), *MATRIX),
    "int4 groups": (INT4, *MATRIX),
    "int4 channels": (compressed_int4(strategy="channel"), "a.weight", (300, 285)),
    "int4 zero points": (compressed_int4(group_size=32, symmetric=False), *MATRIX),
}


def reading(folder, config):
    files = sorted(map(str, folder.glob("*.safetensors")))
    return quantised.read_widened(files, pop_quantisation({"quantization_config": config}))


def random_weight(shape):
    torch.manual_seed(0)
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1) + 0.1).bfloat16()


@pytest.mark.parametrize("case", CASES)
def test_any_block_has_the_library_s_bits(case, tmp_path, monkeypatch):
    monkeypatch.setattr(quantised, "STRIP_ELEMENTS", 5000)
    config, name, shape = CASES[case]
    stored, expected = quantise(name, random_weight(shape), config)
    write_weights(tmp_path, stored | {"norm.weight": torch.ones(3)})
    found = []
    for own, tensor in reading(tmp_path, config):
        found.append(own)
        if own == name:
            inner = tuple(slice(size // 2 - 1, size - 1) for size in shape)
            assert tensor.dtype == expected.dtype and torch.equal(in_full(tensor), expected)
            assert torch.equal(tensor[inner], expected[inner])
    assert sorted(found) == [name, "norm.weight"] and expected.unique().numel() > 20


@pytest.mark.parametrize("config", [FP8, INT4], ids=["fp8", "int4"])
def test_a_rank_reads_little_more_than_its_rows_and_a_strip_at_once(config, tmp_path, monkeypatch):
    write_weights(tmp_path, quantise("a.weight", random_weight((2048, 64)), config)[0])
    monkeypatch.setattr(quantised, "STRIP_ELEMENTS", 128 * 64)
    read, original = [], StoredTensor.__getitem__

    def noting(self, index):
        read.extend(
            [index[0]] if not self.dtype.is_floating_point or self.dtype.itemsize == 1 else []
        )
        return original(self, index)

    monkeypatch.setattr(StoredTensor, "__getitem__", noting)
    for _, tensor in reading(tmp_path, config):
        assert not read
        tensor[slice(1024, 1536), slice(0, 64)]
    assert read == [slice(first, first + 128) for first in range(1024, 1536, 128)]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "modelopt"}, "modelopt"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [128]}, "block"),
        (compressed("int-quantized", type="int", num_bits=8), "int8"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), "float4"),
        (compressed("marlin-24", type="int", num_bits=4), "marlin-24"),
        (compressed_int4(group_size=128, actorder="group"), "actorder"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (INT4 | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_other_schemes_are_refused_by_name(config, named):
    with pytest.raises(InvalidInput, match=named):
        pop_quantisation({"quantization_config": config})


@pytest.mark.parametrize(
    ("case", "part"),
    [
        ("fp8 blocks", "a.weight_scale_inv"),
        ("mxfp4", "a.experts.down_proj_scales"),
        ("compressed fp8 channels", "a.weight_scale"),
        *(("int4 zero points", f"a.weight_{x}") for x in ("scale", "shape", "zero_point")),
    ],
)
def test_a_part_that_is_missing_or_does_not_fit_is_named(case, part, tmp_path):
    config, name, shape = CASES[case]
    stored, _ = quantise(name, random_weight(shape), config)
    for tensors in (
        {n: x for n, x in stored.items() if n != part},
        stored | {part: stored[part][1:]},
    ):
        save_file({n: x.contiguous() for n, x in tensors.items()}, tmp_path / "model.safetensors")
        with pytest.raises(InvalidInput, match=name):
            list(reading(tmp_path, config))


def test_codes_without_their_scales_are_never_taken_for_weights(a):
    codes = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in a.weights.items()}
    with pytest.raises(InvalidInput, match="need their scales"):
        update(Local(a.path), codes)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["DeepSeek-R1", "gpt-oss-20b", "Kimi-K2-Thinking"])
def test_two_ranks_start_and_update_from_quantised_and_plain_folders(release, tmp_path):
    """A trainer's checksum covers every bit of transformers' model."""
    first, second = (write_release(release, tmp_path / str(seed), seed) for seed in (0, 1))
    with Server(tmp_path / "0", "--tp-size=2") as server, RolloutClient(server.url) as client:
        checksums = [server.checksum()]
        for folder in ("1", "0/widened"):
            server.ok("/update_weights_from_disk", model_path=str(tmp_path / folder))
            checksums.append(server.checksum())
        pushed = [WeightSync(client, x, "tensor").push().checksum for x in (first, second)]
        assert checksums == [*pushed, pushed[0]] and pushed[0] != pushed[1]
        assert "is widened to bfloat16: this rank's weights take" in server.log()
