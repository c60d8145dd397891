"""A batch's images among the tree's tokens, and their features for both passes."""

import base64
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rollout.models.interface import grid_positions
from trainer_bridge.policy.attention import KEYWORD
from trainer_bridge.policy.hooks import prepare_tower
from trainer_bridge.policy.tree import PrefixTree

if TYPE_CHECKING:  # importing it takes seconds
    from rollout.models.vision import Encoder, ImageProcessor


@dataclass(frozen=True)
class TreeImages:
    pixels: list[dict[str, Tensor]]  # the tower's inputs, for each distinct image
    places: Tensor  # [image tokens], ascending among the packed ones
    sources: Tensor  # [image tokens]: each one's row in the features of all images, end to end
    positions: Tensor  # [3, packed]: time, height and width


def place_images(
    processor: "ImageProcessor",
    tree: PrefixTree,
    rows: list[tuple[list[int], list[str]]],
    spare: str,
) -> TreeImages:
    """Each row has its prompt and its images, as base64.

    Without any, the tower runs on `spare`, since ZeRO-3, FSDP2 and DDP need it on every rank.
    """
    firsts, count = dict[bytes, int](), 0  # each image's first row in the features
    sources = np.full(len(tree.tokens), -1)
    positions = np.tile(tree.positions.cpu().numpy(), (3, 1))
    for (prompt, files), places, length in zip(rows, tree.places.cpu(), tree.lengths, strict=True):
        if not files or length <= 1:  # a filler
            continue
        images = processor.expand(prompt, list(map(base64.b64decode, files))).images
        own = places[:length].numpy()
        positions[:, own] = grid_positions(images, np.arange(length))
        for image in images:
            if image.data not in firsts:
                firsts[image.data], count = count, count + len(image.positions)
            needed = [position for position in image.positions if position < length]
            sources[own[needed]] = firsts[image.data] + np.arange(len(needed))
    used = np.flatnonzero(sources >= 0)
    tensors = (torch.from_numpy(x).to(tree.tokens.device) for x in (used, sources[used], positions))
    return TreeImages(list(map(processor.pixels, firsts or [base64.b64decode(spare)])), *tensors)


@contextlib.contextmanager
def _as_in_a_server(threads: int) -> Iterator[None]:
    """The tower is torch's code, whose bits depend on settings that a trainer may have changed."""
    cudnn: Any = torch.backends.cudnn
    settings: list[tuple[Any, str, Any]] = [
        (cudnn, "benchmark", False),
        (cudnn, "deterministic", False),
    ]
    with contextlib.ExitStack() as restore:
        for owner in (cudnn.conv, torch.backends.cuda.matmul):
            was, owner.fp32_precision = owner.fp32_precision, "none"  # which inherits
            own = "none" if owner.fp32_precision == was else was
            restore.callback(setattr, owner, "fp32_precision", own)
            owner.fp32_precision = "ieee"
        for owner, name, value in settings:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if threads:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield


def exact_features(encode: "Encoder", images: TreeImages, threads: int) -> Tensor:
    """[rows, depth, hidden]. Each image goes through the tower alone, as in a server."""
    with _as_in_a_server(threads):
        return torch.cat([torch.stack(encode(each), 1) for each in images.pixels])


def feeding_images(network: Any, images: TreeImages) -> contextlib.AbstractContextManager[Any]:
    """Give transformers' text model the features of its own tower, with their gradients.

    The whole model would want each image's tokens once and in order, which a tree does not have.
    """
    from rollout.models.vision import tower_features

    def feed(_: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        pixels = {name: torch.cat([x[name] for x in images.pixels]) for name in images.pixels[0]}
        features = tower_features(network.model.visual, pixels, **{KEYWORD: options[KEYWORD]})
        first, *deep = (x[images.sources] for x in features)
        text = options["inputs_embeds"]
        changes: dict[str, Any] = {
            "inputs_embeds": text.index_copy(1, images.places, first[None].to(text.dtype)),
            "position_ids": images.positions[:, None],
        }
        if deep:
            is_image = text.new_zeros(text.shape[:2], dtype=torch.bool)
            changes["visual_pos_masks"] = is_image.index_fill_(1, images.places, True)
            changes["deepstack_visual_embeds"] = deep
        return args, options | changes

    prepare_tower(network.model.visual)
    return network.get_decoder().register_forward_pre_hook(feed, with_kwargs=True)
