import openai
import torch
from transformers import AutoModelForSequenceClassification

from tests.support.models import make_model, random_ids, save_model
from tests.support.server import Server, pairs
from trainer_bridge import RolloutClient, WeightSync

PROMPTS = [random_ids(length) for length in (3, 48, 70)]
FIXED = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 1}


def assert_close(ours, expected):
    torch.testing.assert_close(torch.tensor(ours), expected.detach(), atol=1e-3, rtol=0)


def test_embeddings_of_a_checkpoint_without_a_head(a, b, tmp_path):
    def expected(model, prompt, size=64):
        last = model.model(torch.tensor([prompt])).last_hidden_state[0, -1, :size]
        return last / last.norm()

    with Server(
        save_model(a.model.model, tmp_path), "--is-embedding", "--chunked-prefill-size", "29"
    ) as server:
        for model, update in [(a.model, b.path), (b.model, b.path)]:
            for prompt, reply in zip(PROMPTS, server.ok("/encode", input_ids=PROMPTS), strict=True):
                assert_close(reply["embedding"], expected(model, prompt))
            server.ok("/update_weights", model_path=update)
        with RolloutClient(server.url) as client:
            for trained in (a.model, b.model.model):  # with a head to leave out, and without
                WeightSync(client, trained)
        api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        reply = api.embeddings.create(model="any", input=PROMPTS, dimensions=10)
        assert_close(reply.data[1].embedding, expected(b.model, PROMPTS[1], 10))
        assert (
            reply.usage.prompt_tokens == 121
            and server.post("/generate", input_ids=[5]).status_code == 400
        )


def test_a_reward_model(tmp_path):
    def reward_model(seed):
        base = make_model("qwen2", seed, num_labels=3, pad_token_id=299)
        model = AutoModelForSequenceClassification.from_config(base.config).eval()
        model.model.load_state_dict(base.model.state_dict())
        return model

    old, new = reward_model(1), reward_model(2)
    padded = [PROMPTS[0] + [299], PROMPTS[1] + [299] * 70, [299, 5, 299, 6, 299], [299] * 3]
    prompts = [*PROMPTS, *padded] * 2  # the second time, padding too is in the prefix cache
    with (
        Server(save_model(old, tmp_path), "--chunked-prefill-size", "29") as server,
        RolloutClient(server.url) as client,
    ):
        for model in (old, new):
            for prompt, reply in zip(
                prompts, server.ok("/classify", input_ids=prompts), strict=True
            ):
                assert_close(reply["embedding"], model(torch.tensor([prompt])).logits[0])
            WeightSync(client, new)


def test_hidden_states_cover_a_cached_prompt(server, a):
    server.generate(PROMPTS[2], **FIXED)
    reply = server.generate(PROMPTS[2], {"return_hidden_states": True}, **FIXED)
    prompt_rows, *later = reply["meta_info"]["hidden_states"]
    expected = a.model.model(
        torch.tensor([PROMPTS[2] + reply["output_ids"][:-1]])
    ).last_hidden_state[0]
    assert_close(prompt_rows + later, expected)
    assert server.post("/encode", input_ids=[5]).status_code == 400


def test_input_embeds_never_meet_the_token_cache(server, a):
    for prompt in ([0] * 40, random_ids(40, 1), random_ids(40, 2)):
        expected = server.generate(prompt, **FIXED)
        rows = a.weights["model.embed_tokens.weight"][prompt]
        reply = server.ok(
            "/generate", input_embeds=rows.tolist(), return_logprob=True, sampling_params=FIXED
        )
        assert pairs(reply) == pairs(expected) and reply["meta_info"]["cached_tokens"] == 0
    assert "rows of 64" in server.post("/generate", input_embeds=[[1.0]]).text
