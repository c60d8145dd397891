"""Programs and files from the last release keep working. `record.py` wrote the expectations."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from msgspec.structs import asdict

from rollout import Settings
from rollout.cli import main
from rollout.frontend.model import resolve_model
from rollout.offline.earlier_digests import earlier_digests
from tests.compatibility import replies, stored, surface
from tests.support.device import cpu_only
from trainer_bridge import RolloutClient, RolloutStream

pytestmark = cpu_only

COMMIT = "71a87a8"
RELEASE = Path(__file__).with_name("releases") / COMMIT
STORED = [RELEASE, RELEASE.with_name("c86b7c2")]  # the releases whose stored files are kept


def recorded(name):
    return json.loads((RELEASE / name).read_text())


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def without_new_options(old, new):
    """A signature may gain keyword-only arguments that have defaults, and a flag more values."""
    if isinstance(old, list) and isinstance(new, list):
        return new[: len(old)]  # fields may be added at the end
    if new == f"{old} [X ...":
        return old
    if all(isinstance(each, str) and each.startswith("{") for each in (old, new)):
        return old if set(old[1:-1].split(",")) <= set(new[1:-1].split(",")) else new
    if not isinstance(old, str) or not isinstance(new, str) or "*, " not in new:
        return new
    head, _, options = new.removesuffix(")").partition("*, ")
    if "*, " not in old and (rest := options.rpartition(", ")[2]).startswith("**"):
        return f"{head}{rest})"
    if "*, " not in old and all("=" in each for each in options.split(", ")):
        return old if old == f"{head[:-2]})" else f"{head[:-2].removesuffix('=None')})"
    known = re.findall(r"\w+(?==)", old)
    kept = [each for each in options.split(", ") if "=" not in each or each.split("=")[0] in known]
    return f"{head}*, {', '.join(kept)})"


def without_new_keys(old, new):
    """A reply may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: without_new_keys(old[key], each) for key, each in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(without_new_keys, old, new))
    return new


def assert_kept(old, new):
    """More may be added, but nothing may go or change."""
    kept = {
        name: {
            key: without_new_options(was, new[name].get(key, "gone")) for key, was in own.items()
        }
        for name, own in old.items()
    }
    assert kept == old


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def tiny(folder):
    with replies.start_server(folder) as running:
        yield running


def test_python_names_and_flags():
    names = json.dumps(recorded("python.json"))
    names = names.replace("weight_staging='device'", "weight_staging='auto'")  # see CHANGELOG.md
    assert_kept(json.loads(names), surface.python_names())
    assert_kept(recorded("flags.json"), surface.flags())


@pytest.mark.parametrize("family", surface.FAMILIES)
def test_sampled_bits(family, tmp_path):
    assert surface.sampled_bits(tmp_path, family) == recorded("bits.json")[family]


def test_config_digests(tmp_path):
    for family, digest in recorded("digests.json").items():
        settings = Settings(model_path=surface.write_model(tmp_path, family), load_format="dummy")
        assert digest in earlier_digests(resolve_model(settings).spec, asdict(settings)), family


def test_routes_and_their_replies(tiny, folder):
    assert_kept(recorded("routes.json"), surface.routes(tiny))
    old, new = lines_of(RELEASE / "generation.jsonl"), replies.generation_replies(tiny, folder)
    for call, before, now in zip(replies.GENERATION, old, new, strict=True):
        if "'tools'" in str(call) and "chat" in call[0]:
            assert "the chat template would drop" in str(now)  # that release left them out
        else:
            assert without_new_keys(before, now) == before, call


def test_embedding_replies(tmp_path):
    old, new = lines_of(RELEASE / "embedding.jsonl"), replies.embedding_replies(tmp_path)
    for call, before, now in zip(replies.EMBEDDING, old, new, strict=True):
        assert without_new_keys(before, now) == before, call


@pytest.mark.parametrize("release", STORED, ids=lambda path: path.name)
def test_a_killed_run_goes_on_to_the_same_file(tiny, folder, tmp_path, release):
    whole = (release / "samples.jsonl").read_bytes()
    output = tmp_path / "samples.jsonl"
    output.write_bytes(whole[: len(whole) * 2 // 5])
    summary = stored.run_offline(release / "run.yaml", str(folder), str(output))
    assert output.read_bytes() == whole and "resumed_samples        2" in summary


def test_a_killed_run_keeps_prompts_whose_tools_the_template_dropped(tiny, folder, tmp_path):
    whole = (STORED[1] / "tool_samples.jsonl").read_bytes()
    (output := tmp_path / "samples.jsonl").write_bytes(whole.splitlines(keepends=True)[0])
    stored.run_offline(
        STORED[1] / "run.yaml", str(folder), str(output), "--input", "tool_prompts.jsonl"
    )
    assert output.read_bytes() == whole


def test_a_killed_run_goes_on_against_a_server_but_not_with_another_model(
    tiny, folder, tmp_path, monkeypatch, capsys
):
    whole = (RELEASE / "samples.jsonl").read_bytes()
    output = tmp_path / "samples.jsonl"
    output.write_bytes(begun := whole[: whole.index(b"\n") + 1])
    monkeypatch.chdir(RELEASE)
    run = ["run", "--config", "run.yaml", "--output", str(output)]
    other = ["--model-path", str(folder), "--json-model-override-args", '{"rope_theta": 77.0}']
    assert main([*run, *other]) and "another model configuration" in capsys.readouterr().err
    assert output.read_bytes() == begun

    config = yaml.safe_load((RELEASE / "run.yaml").read_text())
    del config["load-format"], config["threads"]  # the server has its own
    (remote := tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    assert not main(["run", "--config", str(remote), "--output", str(output), "--server", tiny.url])
    assert output.read_bytes() == whole


def test_a_killed_run_keeps_prompts_that_are_now_rendered_otherwise(tmp_path):
    whole = (RELEASE / "agent_samples.jsonl").read_bytes()
    output = tmp_path / "samples.jsonl"
    output.write_bytes(whole.splitlines(keepends=True)[0])
    stored.run_agent_row(RELEASE / "run.yaml", tmp_path, output)
    assert output.read_bytes() == whole


@pytest.mark.parametrize("release", STORED, ids=lambda path: path.name)
def test_a_saved_position_and_a_log_go_on_with_the_same_samples(tiny, tmp_path, release):
    log = shutil.copytree(release / "log", tmp_path / "log")
    stored.train(tiny.url, log, range(2, 4), json.loads((release / "position.json").read_text()))
    for path in (release / "log" / "samples").iterdir():
        assert (log / "samples" / path.name).read_bytes() == path.read_bytes()
    old, new = (lines_of(each / "metrics.jsonl") for each in (release / "log", log))
    timed = {"tokens_per_second": 0}
    assert new[:2] == old[:2] and [x | timed for x in new] == [x | timed for x in old]


def test_the_types_that_users_are_handed(server, b):
    with RolloutClient(server.url) as client:
        push = client.update_weights(b.path, weight_version="1")
        with RolloutStream(client, [[5]], lambda *_: 0, n=1, max_new_tokens=1) as stream:
            (group,) = stream.next_batch(groups=1).groups
    assert {type(each).__name__: surface.describe_class(type(each)) for each in (push, group)} == {
        "Push": {
            "fields": [
                "weight_version",
                "checksum",
                "servers",
                "seconds",
                "stall_seconds",
                "bytes_sent",
                "changed_share",
            ],
            "bytes_sent": "attribute",
            "changed_share": "attribute",
        },
        "Group": {
            "fields": [
                "id",
                "index",
                "data",
                "samples",
                "rewards",
                "reward_parts",
                "reward_figures",
                "images",
                "episodes",
                "episode_rewards",
                "teacher_logprobs",
                "turns",
                "tool_calls",
                "input",
                "answer_key",
            ],
            "has_signal": "attribute",
            "images_of": "(self, sample)",
            "versions": "attribute",
            "input": "attribute",
            "answer_key": "attribute",
        },
    }
