"""Store a weight in each quantised format, and widen it again with that format's own library.

Each function returns the tensors of the file, and the values that they stand for.
"""

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def fp8(name, weight, config):
    """Neighbouring blocks get different scales, so that a wrong one shows."""
    *experts, rows, columns = weight.shape
    height, width = config["weight_block_size"] or (rows, columns)
    padded = F.pad(weight.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.view(*experts, -1, height, padded.shape[-1] // width, width)
    scales = blocks.abs().amax((-3, -1)) / 448
    scales *= 1 + 3 * torch.rand_like(scales)
    if config.get("scale_fmt") == "ue8m0":
        scales = scales.log2().ceil().exp2()
    codes = (blocks / scales[..., None, :, None]).view(padded.shape).to(torch.float8_e4m3fn)
    stored = {name: codes[..., :rows, :columns], f"{name}_scale_inv": scales}
    if not config["weight_block_size"]:
        scales = stored[f"{name}_scale_inv"] = scales.bfloat16().view(())
    if config["activation_scheme"] == "static":
        stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
    # transformers takes only whole blocks.
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return stored, values[..., :rows, :columns]


def mxfp4(name, weight, config):
    """The codes are random, and of about the weight's size."""
    experts, inputs, outputs = weight.shape
    shape, options = (
        (experts, outputs, inputs // 32),
        {"dtype": torch.uint8, "device": weight.device},
    )
    blocks = torch.randint(256, (*shape, 16), **options)
    scales = torch.randint(119, 123, shape, **options)
    values = weight if weight.is_meta else convert_moe_packed_tensors(blocks, scales)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def compressed(name, weight, config):
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    args, (rows, columns) = scheme.weights, weight.shape
    sides = {"tensor": weight.shape, "channel": (1, columns), "group": (1, args.group_size)}
    height, width = sides.get(args.strategy) or args.block_structure
    padded = F.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.view(-1, height, padded.shape[1] // width, width)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    if args.strategy == "tensor":
        scale, zero = scale.view(1), zero.view(1)
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    own = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    stored = compressor.compress(own, scheme)
    prefix = name.removesuffix("weight")
    values = compressor.decompress(stored, scheme)["weight"]
    return {prefix + key: tensor for key, tensor in stored.items()}, values


def quantise(name, weight, config):
    formats = {"fp8": fp8, "mxfp4": mxfp4, "compressed-tensors": compressed}
    return formats[config["quant_method"]](name, weight, config)
