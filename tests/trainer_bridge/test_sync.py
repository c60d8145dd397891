"""`WeightSync` from one process. test_deepspeed.py has several ranks."""

import copy
import subprocess
import sys

import peft
import pytest
import torch

from rollout import Engine, RolloutError
from rollout.client.connection import Connection
from rollout.client.transaction import FleetTransaction
from tests.support.device import cpu_only
from tests.support.models import make_model, random_ids, rounded, save_model
from tests.support.server import Server, wait_until
from tests.support.training import adapted, gap_to, nudge
from trainer_bridge import RolloutClient, WeightSync
from trainer_bridge.weights.sender import Sender

PROMPT = random_ids(30)
TRANSPORTS = ["distributed", "tensor", "disk"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_pushes_reach_every_server(server, second, server_b, policy, transport, tmp_path):
    with RolloutClient([server.url, second.url]) as client:
        sync = WeightSync(
            client, policy, transport, version=400, bucket_bytes=30000, folder=tmp_path
        )
        assert client.generate(PROMPT).weight_version == "400"
        assert server.checksum() == second.checksum() == server_b.checksum()
        nudge(policy)
        push = sync.push()
        assert (sync.version, push.servers) == (401, [server.url, second.url])
        assert push.checksum == server.checksum() == second.checksum() != server_b.checksum()
        assert gap_to(policy, client) < 1e-3 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_refused_push_changes_nothing_and_the_next_one_works(server, second, policy, transport):
    with RolloutClient([server.url, second.url]) as client:
        sync = WeightSync(client, policy, transport, bucket_bytes=30000)
        before, norm = server.checksum(), policy.model.norm.weight.data
        nudge(policy)
        norm[0] = torch.nan
        with pytest.raises(ValueError, match=r"model\.norm\.weight.* not finite"):
            sync.push()
        assert server.checksum() == second.checksum() == before
        norm[0] = 1
        assert sync.push().weight_version == "1" and gap_to(policy, client) < 1e-3


def test_the_checksum_catches_damage_on_the_way(server, client, policy, monkeypatch):
    sync, stage = WeightSync(client, policy, "tensor"), FleetTransaction.stage
    flip = lambda body: body[:-4] + bytes([body[-4] ^ 1]) + body[-3:]  # noqa: E731
    monkeypatch.setattr(FleetTransaction, "stage", lambda self, body: stage(self, flip(body)))
    with pytest.raises(ValueError, match="checksum"):
        sync.push()
    assert server.info()["weight_version"] == "0"


def test_a_server_that_dies_in_a_push_is_dropped_and_rejoins_only_by_a_push(
    server, policy, a, monkeypatch
):
    with Server(a.path) as doomed, RolloutClient([doomed.url, server.url]) as client:
        sync, send, sent = WeightSync(client, policy, bucket_bytes=30000), Sender.send, []

        def send_and_kill(self, bucket):
            sent.append(None)
            if len(sent) == 3:
                doomed.kill()
            send(self, bucket)

        monkeypatch.setattr(Sender, "send", send_and_kill)
        nudge(policy)
        assert sync.push().servers == [server.url] and gap_to(policy, client) < 1e-3

        with Server(a.path, port=doomed.port) as restarted:
            restarted.ok("/update_weight_version", new_version="1")  # the right label is not enough
            wait_until(
                lambda: (
                    client.generate([5], max_new_tokens=1)
                    and "other weights" in client.fleet.monitor.servers[0].problem
                )
            )
            client.generate_many([[5]] * 4)
            assert restarted.info()["totals"]["output_tokens"] == 0
            assert len(sync.push().servers) == 2
            client.generate_many([[5]] * 4)
            assert restarted.info()["totals"]["output_tokens"] > 0


def test_a_server_that_misses_the_commit_gets_no_requests(server, second, policy, monkeypatch):
    with RolloutClient([second.url, server.url]) as client:
        sync, call = WeightSync(client, policy), Connection.call

        async def lose_the_commit(self, method, route, body=None, **options):
            is_commit = route == "/end_weight_update" and "check_only" not in body
            if is_commit and self.url == second.url:
                second.ok("/abort_weight_update")
            return await call(self, method, route, body, **options)

        monkeypatch.setattr(Connection, "call", lose_the_commit)
        assert sync.push().servers == [server.url]
        assert {sample.weight_version for sample in client.generate_many([[5]] * 6)} == {"1"}


def test_lora_is_merged_into_a_copy_and_the_base_never_drifts(client, policy):
    targets = ["q_proj", "down_proj", "embed_tokens"]
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, modules_to_save=["lm_head"])
    model = peft.get_peft_model(policy, config)
    nudge(model)
    before, sync = copy.deepcopy(model.state_dict()), WeightSync(client, model)
    assert len({sync.push().checksum for _ in range(100)}) == 1
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert gap_to(model, client) < 1e-3
    with model.disable_adapter():
        assert gap_to(model, client) > 0.05


@cpu_only  # only there are the activations of a bfloat16 model float32
def test_tied_weights_go_once_and_in_the_servers_dtype(tmp_path, monkeypatch):
    old, new = (make_model("qwen2", seed, tie_word_embeddings=True) for seed in (1, 2))
    new.value_head, names, send = torch.nn.Linear(64, 1), [], Sender.send
    monkeypatch.setattr(
        Sender, "send", lambda self, bucket: names.extend(bucket.tensors) or send(self, bucket)
    )
    with (
        Server(save_model(old.bfloat16(), tmp_path)) as server,
        RolloutClient(server.url) as client,
    ):
        with pytest.raises(RolloutError, match="value_head"):
            WeightSync(client, new)
        names.clear()
        WeightSync(
            client, torch.compile(new), rename=lambda name: None if "value_head" in name else name
        )
        assert "lm_head.weight" not in names and len(names) == len(set(names))
        assert (
            gap_to(rounded(new, torch.bfloat16), client) < 1e-3
            and server.info()["dtype"] == "bfloat16"
        )
        copies = {name: tensor.clone() for name, tensor in old.state_dict().items()}
        assert WeightSync(client, copies, delta=True).push().checksum == server.checksum()
        copies["lm_head.weight"] += 1
        with pytest.raises(RolloutError, match="are tied, but their values differ"):
            WeightSync(client, copies)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_theta": 5e5}, "rope_theta is 500000.0, the server's 10000.0"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_type"),
    ],
)
def test_another_config_is_refused_at_the_first_push(server, client, changes, key):
    model, before = make_model("llama", attention_bias=True, **changes), server.checksum()
    lora = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"]))
    for each in (model, lora):
        with pytest.raises(ValueError, match=key):
            WeightSync(client, each, "tensor")
    assert server.checksum() == before


def test_a_module_without_a_config_is_pushed(server, server_b, client, policy):
    plain = torch.nn.ModuleDict({"model": policy.model, "lm_head": policy.lm_head})
    for module in plain.modules():
        vars(module).pop("config", None)
    WeightSync(client, plain, "tensor")
    assert server.checksum() == server_b.checksum()


def test_a_state_dict_is_pushed_as_it_changes(server, server_b, client, policy):
    sync = WeightSync(client, torch.compile(policy).state_dict(), "tensor")
    assert server.checksum() == server_b.checksum()
    nudge(policy)
    assert sync.push().checksum != server_b.checksum() and gap_to(policy, client) < 1e-3
    with pytest.raises(RolloutError, match="pass the PEFT model"):
        WeightSync(client, adapted(policy).state_dict())


def test_a_server_s_overrides_count_also_when_it_joins_later(a, client, policy):
    with Server(a.path, "--json-model-override-args", '{"rope_theta": 500000}') as other:
        sync = WeightSync(client, policy, "tensor")
        client.add_server(other.url)
        with pytest.raises(ValueError, match=r"rope_theta.*overrides"):
            sync.push()
        with RolloutClient(other.url) as own:
            WeightSync(own, model := make_model("llama", attention_bias=True, rope_theta=5e5))
            assert gap_to(model, own) < 1e-3


STUCK_TRAINER = """
import sys, torch, trainer_bridge
from rollout.client.transaction import FleetTransaction

FleetTransaction.stage = lambda *_: print(flush=True) or sys.stdin.read()
url, folder = sys.argv[1:]
client = trainer_bridge.RolloutClient(url)
trainer_bridge.WeightSync(client, torch.nn.Linear(2, 2), "disk", folder=folder)
"""


def test_a_killed_trainer_s_folder_is_removed_and_no_other(client, second, policy, tmp_path):
    (mine := tmp_path / "weights-final").mkdir()
    command = [sys.executable, "-c", STUCK_TRAINER, second.url, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline()
        sync = WeightSync(client, policy, "disk", folder=tmp_path)
        assert len(list(tmp_path.glob("weights-*/*.safetensors"))) == 1
        trainer.kill()
    second.ok("/abort_weight_update")
    sync.push()
    assert list(tmp_path.iterdir()) == [mine]


def test_a_misspelt_option_gets_the_nearest_name(a, client, policy):
    for call, nearest in [
        (lambda: WeightSync(client, policy, bucket_byte=1), "bucket_bytes"),
        (lambda: RolloutClient("http://127.0.0.1:1", time_out=1), "timeout"),
        (lambda: client.generate(PROMPT, max_tokens=1), "max_new_tokens"),
        (lambda: client.generate_many([PROMPT], seed=1), "sampling_seed"),
        (lambda: client.update_weights(a.path, inflight="keep"), "in_flight"),
        (lambda: Engine(model_path=a.path, context_lenght=8), "context_length"),
    ]:
        with pytest.raises(ValueError, match=f"did you mean '{nearest}'"):
            call()
