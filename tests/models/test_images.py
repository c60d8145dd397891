import functools
import json
import shutil

import openai
import pytest
import torch
from datasets import Dataset
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
)

import rollout
from rollout.cli import main
from rollout.data.images import as_base64, opened, split_with_images
from tests.support.device import cpu_only
from tests.support.families import WITH_TOWERS, tiny_with_tower
from tests.support.images import (
    PICTURE,
    PLACEHOLDERS,
    SLOT,
    encoded,
    noise,
    processor,
    save_with_images,
)
from tests.support.models import gap, logprobs_of, random_ids, save_model
from tests.support.server import Server, pairs
from trainer_bridge import RolloutClient, RolloutStream, WeightSync

FIXED = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 2}
tiny_qwen = functools.partial(tiny_with_tower, "qwen2_5_vl")


@torch.no_grad()
def gap_to(model, reply, images):
    (tokens, logprobs), prompt = pairs(reply), reply["prompt_token_ids"]
    ids = torch.tensor([prompt + tokens])
    inputs = processor(images=images, return_tensors="pt") if images else {}
    model.model.rope_deltas = None
    logits = model(input_ids=ids, mm_token_type_ids=(ids == PICTURE).int(), **inputs).logits
    logits[..., PLACEHOLDERS] = -torch.inf
    return gap(
        logprobs,
        logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].tolist(),
    )


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    flags = [
        "--chunked-prefill-size",
        "23",
        "--allowed-local-media-path",
        folder,
        "--max-image-pixels",
        "40000",
    ]
    with Server(save_with_images(tiny_qwen(1), folder), *flags) as running:
        running.folder = folder
        yield running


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


def test_a_placeholder_is_never_sampled_and_still_has_a_score(qwen):
    """The model is nearly uniform at this temperature, so 3,000 tokens would hold about twenty."""
    hot = {"max_new_tokens": 300, "ignore_eos": True, "temperature": 50, "sampling_seed": 0}
    replies = qwen.generate([7], n=10, **hot)
    drawn = {token for reply in replies for token in pairs(reply)[0]}
    assert set(range(300)) - drawn == set(PLACEHOLDERS)

    fields = {"image_data": encoded(noise(56, 56, 1)), "logprob_start_len": 0} | ASK
    first = qwen.generate(ONE, fields, **FIXED)
    again = qwen.generate(first["prompt_token_ids"] + pairs(first)[0], fields, max_new_tokens=0)
    scores = [entry[0] for entry in again["meta_info"]["input_token_logprobs"][1:]]
    assert scores[-6:] == pairs(first)[1] and min(scores) > -100
    refused = qwen.post("/generate", **qwen.body([7], logit_bias={PICTURE: 5}))
    assert refused.status_code == 400 and "never sampled" in refused.text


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


ASKED = [{"role": "user", "content": "What is this?"}]


def sample_gap(model, sample, images):
    entries = [
        [value, token] for value, token in zip(sample.logprobs, sample.output_ids, strict=True)
    ]
    reply = {"prompt_token_ids": sample.prompt_ids, "meta_info": {"output_token_logprobs": entries}}
    return gap_to(model, reply, images)


@pytest.mark.parametrize("family", WITH_TOWERS)
@pytest.mark.slow
def test_each_family_beside_its_tower_through_the_python_api(family, tmp_path):
    model, images = tiny_with_tower(family), [noise(140, 84, 1), noise(56, 112, 2)]
    path = save_with_images(model, tmp_path)
    if family == "qwen3_vl_moe":  # as it is published
        tensors = model.state_dict().items()
        flipped = {n: t.mT.contiguous() if ".experts." in n else t for n, t in tensors}
        save_file(flipped, tmp_path / "model.safetensors")
    rows = [
        {"prompt": ASKED, "images": images},
        {"prompt": ASKED},
        {"input_ids": ONE, "image": images[1]},
    ]
    ranks = 1 + (family == "qwen3_5")
    with rollout.Engine(model_path=path, chunked_prefill_size=23, tp_size=ranks) as engine:
        samples = engine.generate(rows, **FIXED)
        assert engine.generate(rows[0], **FIXED)[0].logprobs == samples[0].logprobs
    owns = images, [], images[1:]
    assert max(sample_gap(model, *each) for each in zip(samples, owns, strict=True)) < 1e-3


@pytest.mark.slow
def test_a_trainer_on_text_pushes_to_a_published_qwen3_5(tmp_path):
    """It has no tower and shorter names, and its checkpoint has no image processor."""
    path = save_model(tiny_with_tower("qwen3_5"), tmp_path / "served")
    tensors = load_file(f"{path}/model.safetensors") | {"mtp.fc.weight": torch.ones(2)}
    save_file(tensors, f"{path}/model.safetensors")
    text = AutoModelForCausalLM.from_pretrained(save_model(tiny_with_tower("qwen3_5", 2), tmp_path))
    with Server(path) as server, RolloutClient(server.url) as client:
        for model in (text, tiny_with_tower("qwen3_5", 3), text):
            assert WeightSync(client, model).push().checksum == server.checksum()
            tokens, logprobs = pairs(server.generate(prompt := random_ids(30), **FIXED))
            assert gap(logprobs, logprobs_of(model, prompt, tokens, without=PLACEHOLDERS)) < 1e-3
        body = server.body(ONE, {"image_data": encoded(noise(56, 56, 1))})
        assert "no image processor" in server.post("/generate", **body).text


def test_the_ways_in_which_data_sets_store_an_image(tmp_path, caplog):
    image = noise(8, 8, 1)
    image.save(path := tmp_path / "a.png")
    text, part = {"type": "text", "text": "What is this?"}, {"type": "image"}

    def asked(*parts):
        return [{"role": "user", "content": list(parts)}]

    url = f"data:image/png;base64,{encoded(image)}"
    for row in [
        {"prompt": ASKED, "image": image},
        {"prompt": ASKED, "images": [str(path)]},
        {"prompt": ASKED, "Image": encoded(image)},
        {"prompt": ASKED, "images": json.dumps([str(path)])},
        {"prompt": ASKED, "image": str(shutil.copy(path, tmp_path / "bare"))},
        {"prompt": ASKED, "image": encoded(image, "BMP")},
        {
            "prompt": [{"role": "user", "content": "<image>What is this?"}],
            "images": [{"path": path}],
        },
        {
            "prompt": asked(part | {"text": None}, text),
            "images": [{"bytes": path.read_bytes(), "path": None}],
        },
        {"messages": asked(part | {"image": image}, text), "images": None},
        asked({"type": "image_url", "image_url": {"url": url}}, text),
    ]:
        prompt, data, sources = split_with_images(row)
        assert prompt == asked(part, text) and json.dumps(data)
        assert [opened(each).tobytes() for each in as_base64(sources)] == [image.tobytes()]
    row = {"prompt": ASKED, "image": "python:3.11"}
    assert split_with_images(row) == (ASKED, {"image": "python:3.11"}, [])
    with pytest.raises(ValueError, match="'image' holds images, but the model has no vision"):
        split_with_images(row | {"image": url}, has_vision=False)
    for row, cause in [
        ({"prompt": ASKED, "image": "cats/0001"}, "'cats/0001' names no image"),
        ({"prompt": ASKED, "image_1": image}, "'image_1' holds images"),
        ({"prompt": ASKED, "image": b"a", "images": [b"b"]}, "keep one column"),
        ({"prompt": asked(part, part), "image": image}, "more placeholders"),
        ({"prompt": asked(part), "images": [image] * 2}, "no place for 1"),
        ({"prompt": ASKED, "image": "absent.png"}, "absent.png"),
        ({"prompt": ASKED, "images": [str(path), "a-b"]}, "a-b"),
        ({"prompt": asked(part), "image": "a-b"}, "a-b"),
        ({"prompt": ASKED, "image": "https://example.com/get?id=1"}, "download"),
        ({"prompt": ASKED, "image": "https://example.com/a.png"}, "download"),
    ]:
        with pytest.raises(ValueError, match=cause):
            as_base64(split_with_images(row)[2])


def test_a_stream_hands_the_trainer_each_row_s_images_and_a_run_takes_the_same_rows(qwen, tmp_path):
    model = tiny_qwen(1)
    data = Dataset.from_list(
        [{"prompt": ASKED, "image": noise(56 + 28 * k, 56, k)} for k in range(3)]
    )
    options = {"n": 2, "max_new_tokens": 4, "ignore_eos": True, "shuffle": False}
    with RolloutClient(qwen.url) as client:
        WeightSync(client, model)
        with RolloutStream(client, data, lambda *_: 0, **options) as stream:
            batch = stream.next_batch(3)
    for part in batch.micro_batches(2):
        inputs = processor(images=[x for own in part.images for x in own], return_tensors="pt")
        inputs |= {"mm_token_type_ids": (part.input_ids == PICTURE).int()}
        logits = model(part.input_ids, part.attention_mask, **inputs).logits.roll(1, 1)
        logits[..., PLACEHOLDERS] = -torch.inf
        assert (
            part.compare(logits.log_softmax(-1).gather(2, part.input_ids[..., None])[..., 0]) < 1e-3
        )

    data.to_parquet(tmp_path / "a.parquet")
    flags = ["--input", tmp_path / "a.parquet", "--output", tmp_path / "out", "--server", qwen.url]
    assert main(["run", *map(str, flags), "--n", "1", "--max-new-tokens", "2"]) == 0
    lines = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert [x["prompt_ids"] for x in lines] == [g.samples[0].prompt_ids for g in batch.groups]
    assert all(line["data"] == {} for line in lines)
