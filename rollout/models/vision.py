"""A prompt's images: their tokens, which are found off the step loop, and their features."""

import functools
import io
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import PIL.Image
import PIL.ImageOps
import torch
from torch import Tensor
from transformers import AutoModel, AutoProcessor
from transformers.initialization import no_init_weights

from rollout.errors import InvalidInput
from rollout.kernels.interface import Kernels
from rollout.models.families.common import parse_config
from rollout.models.names import TOWER
from rollout.models.weights import LiveWeights
from rollout.protocol.messages import ExpandedPrompt, Image
from rollout.protocol.model_spec import DecoderSpec, ModelSpec
from rollout.protocol.settings import Settings

PREPARED_BYTES = 2 * 2**30
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


@dataclass(frozen=True)
class _Prepared:
    ids: list[int]  # what stands in a prompt for this image
    inputs: dict[str, Tensor]
    columns: int  # of its grid of tokens, where positions follow that

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs.values())


# From what an image processor gives for one image to its embeddings, and those for later layers.
Encoder = Callable[[dict[str, Tensor]], list[Tensor]]


def _config_of(spec: ModelSpec) -> Any:
    source: Any = spec.network.tower if isinstance(spec.network, DecoderSpec) else spec.network
    return parse_config(json.loads(source.config))


def tower_features(tower: Any, inputs: dict[str, Tensor], **options: Any) -> list[Tensor]:
    """The embeddings of images, and those for later layers: each [tokens, hidden]."""
    made = tower(
        inputs["pixel_values"].to(tower.dtype), grid_thw=inputs["image_grid_thw"], **options
    )
    return [made.pooler_output, *(getattr(made, "deepstack_features", None) or ())]


def add_tower(spec: ModelSpec, kernels: Kernels, weights: LiveWeights) -> Encoder:
    """Give our decoder transformers' vision tower, before any weights are loaded."""
    config = _config_of(spec).vision_config
    if spec.model_type == "qwen2_5_vl":  # which no auto class knows
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

        build: Any = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel._from_config
    else:
        build = AutoModel.from_config
    with no_init_weights(), kernels.device:
        tower = build(config, dtype=kernels.activation_dtype).eval().requires_grad_(False)
    weights.adopt_tower(tower, TOWER)
    weights.renames.append((r"^visual\.", TOWER))
    return functools.partial(tower_features, tower)


class ImageProcessor:
    def __init__(self, spec: ModelSpec, device: torch.device, settings: Settings) -> None:
        self._settings = settings
        self._most_pixels = settings.max_image_pixels
        self._device = device
        self._placeholder = _config_of(spec).image_token_id
        self._has_grid = spec.model_type != "idefics3"
        self._cache: dict[bytes, _Prepared] = {}  # the least recently used first
        self._lock = threading.Lock()

    @functools.cached_property
    def _processor(self) -> Any:
        """Only the first image needs it. A trainer on text saves its checkpoints without one."""
        settings = self._settings
        location = settings.tokenizer_path or settings.model_path
        loader: Any = AutoProcessor
        options = {"revision": settings.revision, "trust_remote_code": False}
        if self._has_grid:  # its whole processor would also need one for videos
            from transformers.models.auto.image_processing_auto import AutoImageProcessor as loader

            # By default, the pixels would depend on whether torchvision is installed.
            options["backend"] = "pil"
        try:
            return loader.from_pretrained(location, **options)
        except Exception as error:  # it raises many kinds
            raise InvalidInput(f"no image processor in {location!r}: {error}") from None

    def _prepared(self, data: bytes) -> _Prepared:
        """Kept from a request's arrival to its prefill, so that the step loop need not do it."""
        found = self._cache.get(data) or self._prepare(data)
        with self._lock:
            self._cache[data] = self._cache.pop(data, found)
            held = sum(len(key) + each.nbytes for key, each in self._cache.items())
            while held > PREPARED_BYTES:
                held -= len(oldest := next(iter(self._cache))) + self._cache.pop(oldest).nbytes
        return found

    def _open(self, data: bytes) -> PIL.Image.Image:
        image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > self._most_pixels:
            raise ValueError(f"{image.width} x {image.height} pixels exceed --max-image-pixels")
        return PIL.ImageOps.exif_transpose(image).convert("RGB")

    def _prepare(self, data: bytes) -> _Prepared:
        processor = self._processor
        try:
            options: dict[str, Any] = {"images": [self._open(data)], "return_tensors": "pt"}
            if not self._has_grid:
                options |= {"text": processor.image_token, "add_special_tokens": False}
            made = processor(**options)
        except Exception as error:  # damaged files raise many kinds
            raise InvalidInput(
                f"image_data: cannot use the picture ({', '.join(FORMATS)}): {error}"
            ) from None
        inputs = {k: v for k, v in made.items() if k.startswith(("pixel_", "image_grid"))}
        if not self._has_grid:
            return _Prepared(made["input_ids"][0].tolist(), inputs, 0)
        _, rows, columns = (inputs["image_grid_thw"][0] // processor.merge_size).tolist()
        return _Prepared([self._placeholder] * (rows * columns), inputs, columns)

    def pixels(self, data: bytes) -> dict[str, Tensor]:
        """The tower's inputs for one image, on the device."""
        return {name: x.to(self._device) for name, x in self._prepared(data).inputs.items()}

    def expand(self, prompt: list[int], images: list[bytes]) -> ExpandedPrompt:
        """The prompt has one placeholder for each image, or all of their tokens already."""
        prepared = list(map(self._prepared, images))
        counts = [each.ids.count(self._placeholder) for each in prepared]
        found = prompt.count(self._placeholder)
        if found != sum(counts):
            if found != len(images):
                raise InvalidInput(
                    f"image_data: {len(images)} pictures for {found} placeholders in the prompt"
                )
            upcoming = iter(prepared)
            prompt = [
                i for t in prompt for i in (next(upcoming).ids if t == self._placeholder else [t])
            ]
        positions = [at for at, token in enumerate(prompt) if token == self._placeholder]
        placed = []
        for data, each, count in zip(images, prepared, counts, strict=True):
            placed.append(Image(data, positions[:count], each.columns))
            positions = positions[count:]
        return ExpandedPrompt(prompt, placed)


class Vision:
    def __init__(self, processor: ImageProcessor, encode: Encoder) -> None:
        self.processor = processor
        self._encode = encode
        self.features = functools.lru_cache(64)(self._features)  # to be cleared at a switch

    def _features(self, data: bytes) -> Tensor:
        """[tokens, depth, hidden], as `InputEmbeddings` takes them."""
        features = self._encode(self.processor.pixels(data))
        return torch.stack([each.reshape(-1, each.shape[-1]) for each in features], 1)
