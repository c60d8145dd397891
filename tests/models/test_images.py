import base64
import io

import openai
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.device import cpu_only
from tests.support.models import gap, random_ids, save_model
from tests.support.server import Server, pairs
from trainer_bridge import RolloutClient, WeightSync

PICTURE, START, END = 290, 291, 292
FIXED = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 1}
processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 56 * 56, "longest_edge": 200 * 200})


def noise(width, height, seed):
    generator = torch.Generator().manual_seed(seed)
    return Image.fromarray(
        torch.randint(256, (height, width, 3), generator=generator).byte().numpy()
    )


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def tiny_qwen(seed):
    torch.manual_seed(seed)
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {
        "vocab_size": 300,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_parameters": rotary,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "initializer_range": 0.15,
    }
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
        "fullatt_block_indexes": [0],
        "initializer_range": 0.1,
    }
    ids = {
        "image_token_id": PICTURE,
        "video_token_id": 293,
        "vision_start_token_id": START,
        "vision_end_token_id": END,
    }
    config = AutoConfig.for_model("qwen2_5_vl", text_config=text, vision_config=vision, **ids)
    return AutoModelForImageTextToText.from_config(config).eval()


@torch.no_grad()
def gap_to(model, reply, images):
    (tokens, logprobs), prompt = pairs(reply), reply["prompt_token_ids"]
    ids = torch.tensor([prompt + tokens])
    inputs = processor(images=images, return_tensors="pt") if images else {}
    model.model.rope_deltas = None
    logits = model(input_ids=ids, mm_token_type_ids=(ids == PICTURE).int(), **inputs).logits
    return gap(
        logprobs,
        logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].tolist(),
    )


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    processor.save_pretrained(folder)
    flags = [
        "--chunked-prefill-size",
        "23",
        "--allowed-local-media-path",
        folder,
        "--max-image-pixels",
        "40000",
    ]
    with Server(save_model(tiny_qwen(1), folder), *flags) as running:
        running.folder = folder
        yield running


SLOT = [START, PICTURE, END]
ONE, TWO = [*random_ids(5), *SLOT, *random_ids(30)], [7, *SLOT, 8, 9, *SLOT, 10]
ASK = {"return_prompt_token_ids": True}


def test_qwen_matches_transformers_before_and_after_an_update(qwen):
    pictures = [[noise(140, 84, 1)], [], [noise(56, 112, 2), noise(112, 112, 3)]]
    fields = ASK | {"image_data": [list(map(encoded, own)) for own in pictures]}
    with RolloutClient(qwen.url) as client:
        for model, following in [(tiny_qwen(1), tiny_qwen(2)), (tiny_qwen(2), tiny_qwen(1))]:
            replies = qwen.generate([ONE, random_ids(20), TWO], fields, **FIXED)
            assert max(gap_to(model, *each) for each in zip(replies, pictures, strict=True)) < 1e-3
            WeightSync(client, following)


def test_the_cache_is_keyed_by_content_and_expanded_prompts_are_taken(qwen):
    first, other = (
        qwen.generate(ONE, ASK | {"image_data": encoded(noise(140, 84, s))}, **FIXED)
        for s in (4, 5)
    )
    assert other["meta_info"]["cached_tokens"] == 0 and pairs(other) != pairs(first)
    noise(140, 84, 4).save(qwen.folder / "same.png")
    again = qwen.generate(
        first["prompt_token_ids"], {"image_data": str(qwen.folder / "same.png")}, **FIXED
    )
    assert again["meta_info"]["cached_tokens"] == 48 and pairs(again) == pairs(first)


def test_bad_pictures(qwen, tmp_path):
    noise(56, 56, 1).save(tmp_path / "outside.png")
    for data, cause in [
        (str(tmp_path / "outside.png"), "--allowed-local-media-path"),
        (f"{qwen.url}/health", "--allowed-media-domains"),
        (encoded(noise(300, 300, 1)), "--max-image-pixels"),
        ("bm90IGEgcGljdHVyZQ==", "cannot use"),
        ([encoded(noise(56, 56, 1))] * 2, "2 pictures for 1"),
    ]:
        response = qwen.post("/generate", **qwen.body(ONE, {"image_data": data}))
        assert response.status_code == 400 and cause in response.text


@cpu_only
@pytest.mark.slow
def test_smolvlm_names_a_colour_fetched_from_an_allowed_host(tmp_path):
    from functools import partial
    from http.server import HTTPServer, SimpleHTTPRequestHandler

    from tests.support.server import background

    Image.new("RGB", (512, 32), "red").save(
        tmp_path / "red.png"
    )  # narrow, so that it makes few tiles
    files = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    fetched = background.submit(files.handle_request)
    flags = ["--allowed-media-domains", "127.0.0.1", "--threads", "2", "--max-total-tokens", "4096"]
    with files, Server("HuggingFaceTB/SmolVLM-256M-Instruct", *flags) as server:
        picture = {
            "type": "image_url",
            "image_url": {"url": f"http://127.0.0.1:{files.server_port}/red.png"},
        }
        messages = [
            {
                "role": "user",
                "content": [picture, {"type": "text", "text": "What color is this image?"}],
            }
        ]
        api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        reply = api.chat.completions.create(
            model="any", messages=messages, max_tokens=16, temperature=0
        )
    assert fetched.done() and "red" in reply.choices[0].message.content.lower()


@cpu_only
def test_a_tiny_smolvlm_matches_transformers_before_and_after_an_update(tmp_path):
    real = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    real.save_pretrained(tmp_path)

    def tiny(seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2, "initializer_range": 0.15}
        text = sizes | {"model_type": "llama", "vocab_size": len(real.tokenizer)}
        vision = sizes | {"image_size": 512, "patch_size": 16}
        more = {"scale_factor": 4, "image_token_id": real.image_token_id, "pad_token_id": 2}
        config = AutoConfig.for_model("idefics3", text_config=text, vision_config=vision, **more)
        return AutoModelForImageTextToText.from_config(config).eval()

    image, prompt = noise(200, 20, 1), "Look: <image> What is it?"
    inputs = real(text=prompt, images=[image], return_tensors="pt")
    ids, pixels = inputs["input_ids"][0].tolist(), {k: inputs[k] for k in inputs if "pixel" in k}
    tiny(1).save_pretrained(tmp_path)
    with Server(tmp_path) as server, RolloutClient(server.url) as client:
        for model in (tiny(1), tiny(2)):
            fields = ASK | {"image_data": [encoded(image), None]}
            fields |= {"text": [prompt, "No picture."], "input_ids": None}
            reply, _ = server.generate([], fields, **FIXED)
            tokens, logprobs = pairs(reply)
            logits = model(input_ids=torch.tensor([ids + tokens]), **pixels).logits[0]
            expected = logits[len(ids) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
            assert reply["prompt_token_ids"] == ids and gap(logprobs, expected.tolist()) < 1e-3
            WeightSync(client, tiny(2))
