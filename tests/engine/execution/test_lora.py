import copy

import peft
import pytest

from tests.support.models import gap, logprobs_of, random_ids
from tests.support.server import Server, pairs
from tests.support.training import adapted, gap_to, nudge
from trainer_bridge import RolloutClient, RolloutStream, WeightSync

PROMPT = random_ids(40)
FIXED = {"max_new_tokens": 8, "ignore_eos": True, "sampling_seed": 1}


def load(server, name, folder, **options):
    return server.post("/load_lora_adapter", lora_name=name, lora_path=str(folder), **options)


@pytest.fixture(scope="module")
def _two_ranks(a):
    flags = ["--tp-size", "2", "--max-loaded-loras", "3", "--speculative-algorithm", "NGRAM"]
    with Server(a.path, *flags) as running:
        yield running


@pytest.fixture
def server(_two_ranks, a):
    _two_ranks.reset(a.path)
    for name in _two_ranks.get("/weights_checksum")["adapters"]:
        _two_ranks.ok("/unload_lora_adapter", lora_name=name)
    return _two_ranks


def test_several_adapters_in_one_batch_before_and_after_an_update(server, a, b, tmp_path):
    adapted(a.model, tmp_path / "x")
    adapted(
        a.model,
        tmp_path / "y",
        r=2,
        target_modules=["v_proj", "down_proj"],
        use_rslora=True,
        alpha_pattern={"v_proj": 3},
    )
    assert [load(server, name, tmp_path / name).status_code for name in "xy"] == [200, 200]
    for base in (a, b):
        server.ok("/update_weights", model_path=base.path)
        names = ["x", None, "y", "x"]
        replies = server.generate([PROMPT] * 4, {"lora_path": names}, **FIXED)
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 0, 0, 32]
        for name, reply in zip(names, replies, strict=True):
            oracle = (
                peft.PeftModel.from_pretrained(copy.deepcopy(base.model), tmp_path / name)
                if name
                else base.model
            )
            assert gap(pairs(reply)[1], logprobs_of(oracle, PROMPT, reply["output_ids"])) < 1e-3
            assert pairs(server.generate(PROMPT, {"lora_path": name}, **FIXED)) == pairs(reply)


def test_drafts_change_no_bit_with_an_adapter_on_two_ranks(server, a, tmp_path):
    """A resumed request for one token leaves nothing to draft."""
    adapted(a.model, tmp_path)
    load(server, "x", tmp_path)
    params = FIXED | {"logit_bias": {7: 12.0, 8: 10.5}, "max_new_tokens": 40}
    reply = server.generate(PROMPT, {"lora_path": "x"}, **params)
    assert reply["meta_info"]["spec_verify_ct"] > 0
    ids, logprobs = pairs(reply)
    for made in range(40):
        fields = {"lora_path": "x", "resumed_tokens": made}
        step = server.generate(PROMPT + ids[:made], fields, **params | {"max_new_tokens": 1})
        assert pairs(step) == ([ids[made]], [logprobs[made]])


def test_idle_adapters_are_evicted_and_busy_ones_outlast_their_names(server, a, tmp_path):
    adapted(a.model, tmp_path)
    load(server, "pinned", tmp_path, pinned=True)
    load(server, "busy", tmp_path)
    running = server.start_endless(PROMPT, {"lora_path": "busy"})
    for step in range(4):
        loaded = load(server, f"v{step}", tmp_path).json()["loaded_adapters"]
    assert loaded == ["pinned", "busy", "v2", "v3"]
    server.ok("/unload_lora_adapter", lora_name="busy")
    server.await_tokens()
    assert not running.done()
    assert (
        "lora_path" in server.post("/generate", **server.body(PROMPT, {"lora_path": "busy"})).text
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"use_dora": True}, "use_dora"), ({"target_modules": ["embed_tokens"]}, "embed_tokens")],
)
def test_what_is_not_plain_lora_is_refused(server, a, tmp_path, options, cause):
    adapted(a.model, tmp_path, **options)
    response = load(server, "x", tmp_path)
    assert response.status_code == 400 and cause in response.text


def test_pushing_only_the_adapter(server, b):
    model = adapted(b.model)
    with RolloutClient(server.url) as client:
        sync = WeightSync(client, model, adapter_only=True, version=7)
        switches = server.info()["totals"]["switches"]
        with RolloutStream(client, [PROMPT], lambda *_: 0, n=2, max_new_tokens=3) as stream:
            for version in range(7, 12):
                batch = stream.next_batch(groups=1)
                assert batch.versions[batch.loss_mask].unique().tolist() == [version]
                assert gap_to(model, client) < 1e-3
                nudge(model)
                sync.push()
    assert server.info()["totals"]["switches"] == switches


def test_a_pushed_adapter_is_the_default_for_every_client(server, b, a):
    model = adapted(b.model)
    with RolloutClient(server.url) as client, RolloutClient(server.url) as other:
        sync = WeightSync(client, model, adapter_only=True, version=7)
        running = server.start_endless(PROMPT)
        models = {"7": copy.deepcopy(model), "8": model}
        nudge(model)
        sync.push()
        server.await_tokens()
        server.ok("/interrupt")
        ids, logprobs = pairs(running.result())
        spans = running.result()["meta_info"]["weight_versions"]
        assert [span["version"] for span in spans] == ["7", "8"]
        for span in spans:
            own = slice(span["start"], min(span["end"], span["start"] + 10))
            theirs = logprobs_of(models[span["version"]], PROMPT, ids[: own.stop])
            assert gap(logprobs[own], theirs[own]) < 1e-3

        for _ in range(6):  # more than the server keeps
            nudge(model)
            sync.push()
        assert other.generate(PROMPT).weight_version == "14" and gap_to(model, other) < 1e-3
        name = server.get("/weights_checksum")["default_lora"]
        assert "default adapter" in server.post("/unload_lora_adapter", lora_name=name).text
        other.update_weights(a.path)
        assert gap_to(a.model, other) < 1e-3
        assert sync.push().weight_version == "15" and gap_to(model, other) < 1e-3


def test_an_unknown_default_adapter_changes_nothing(server, b):
    before = server.checksum()
    response = server.post("/update_weights", model_path=b.path, default_lora="nobody")
    assert "default_lora" in response.text and server.checksum() == before
