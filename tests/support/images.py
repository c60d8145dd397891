"""Pictures, and checkpoints that take them."""

import base64
import copy
import io

import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.models import save_model, tokenizer

PICTURE, START, END = 290, 291, 292
PLACEHOLDERS = [PICTURE, 293]  # with a video's
SLOT = [START, PICTURE, END]
processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 56 * 56, "longest_edge": 200 * 200})


def noise(width, height, seed):
    generator = torch.Generator().manual_seed(seed)
    return Image.fromarray(
        torch.randint(256, (height, width, 3), generator=generator).byte().numpy()
    )


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<start><pad><end>' }}{% endfor %}{% endfor %}"
)


def save_with_images(model, folder):
    save_model(model, folder)
    processor.save_pretrained(folder)
    own = copy.deepcopy(tokenizer())
    own.add_tokens([f"<{k}>" for k in range(len(own), PICTURE)] + ["<pad>", "<start>", "<end>"])
    own.chat_template = TEMPLATE
    own.save_pretrained(folder)
    return str(folder)
