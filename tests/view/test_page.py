"""Each view in a real browser, on a folder that a real stream and `RunLog` have written."""

import contextlib
import copy
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from rollout.cli import main
from tests.support.server import Server, wait_until
from tests.support.training import nudge, trainer_logprobs
from trainer_bridge import RolloutClient, RolloutStream, RunLog, WeightSync

MARKUP = "<img src=x onerror=document.title='run'>"
ROWS = [{"prompt": f"{MARKUP} {k}", "level": k} for k in range(3)]
OLD = Path(__file__).parents[1] / "compatibility/releases/71a87a8"


async def episode(conversation, row):
    reply = await conversation.generate()
    await conversation.append('[{"name": "not a call"}]')
    await conversation.generate()
    return [0, 1, reply.output_ids[0] % 2][row["level"]]


@pytest.fixture(scope="module")
def folder(a, tmp_path_factory):
    path, model = tmp_path_factory.mktemp("run"), copy.deepcopy(a.model)
    options = {"episode": episode, "n": 8, "max_new_tokens": 6, "ignore_eos": True}
    with Server(a.path) as server, RolloutClient(server.url) as client, RunLog(path) as log:
        sync = WeightSync(client, model, "tensor")
        with RolloutStream(client, ROWS, **options) as stream:
            for step in range(3):
                batch = stream.next_batch(3)
                for part in batch.micro_batches(5):
                    part.compare(trainer_logprobs(model, part))
                nudge(model)
                log.step(step, batch, sync.push())
    return path


@contextlib.contextmanager
def viewing(*paths):
    command = [sys.executable, "-m", "rollout", "view", *map(str, paths), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False) as http:
                wait_until(lambda: http.get("/api/runs").json()["is_ready"])
                yield url, http
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture(scope="module")
def viewer(folder):
    with viewing(folder, OLD / "log", OLD / "samples.jsonl") as both:
        yield both


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "the viewer's tests need chromium on the PATH"
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        yield page
        assert not errors and page.title() == "rollout view" and not page.locator("img").count()


def lines_of(folder):
    files = sorted(folder.glob("samples/*.jsonl"))
    return [json.loads(line) for path in files for line in path.read_bytes().splitlines()]


@pytest.mark.slow
def test_the_overview_overlays_runs_names_trouble_and_opens_a_step(page, viewer):
    page.goto(viewer[0])
    reward = page.locator(".chart").first
    expect(reward.locator(".scatterlayer .trace")).to_have_count(2)
    for text in ("6groups with no signal", "1prompts never solved", "1prompts always solved"):
        expect(page.locator(".tiles")).to_contain_text(text)
    point = reward.locator(".trace").first.locator(".point").nth(1).bounding_box()
    page.mouse.click(point["x"] + 2, point["y"] + 2)
    expect(page.locator("#count")).to_have_text("1 to 24 of 24")
    assert page.url.endswith("run=0&step=1")
    page.goto(f"{viewer[0]}/#/overview?run=2")
    expect(page.locator("tbody tr")).to_have_count((OLD / "samples.jsonl").read_text().count("\n"))
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    expect(page.locator("body")).not_to_have_css("background-color", light)


@pytest.mark.slow
def test_samples_are_filtered_sorted_and_exported(page, viewer, folder):
    page.goto(f"{viewer[0]}/#/samples")
    page.fill("[name=min_reward]", "0.5")
    page.keyboard.press("Enter")
    expected = [line for line in lines_of(folder) if line["reward"] >= 0.5]
    expect(page.locator("#count")).to_contain_text(f"of {len(expected)}")
    page.reload()
    with page.expect_download() as download:
        page.click("text=as JSONL")
    assert list(map(json.loads, download.value.path().read_bytes().splitlines())) == expected
    page.click("th >> text=Step")
    expect(page.locator("tbody td").first).to_have_text("2")


@pytest.mark.slow
def test_a_group_and_a_sample_down_to_the_token(page, viewer, folder):
    page.goto(f"{viewer[0]}/#/group?step=0&prompt=2")
    own = [line for line in lines_of(folder)[:24] if line["index"] == 2]
    expect(page.locator(".member")).to_have_count(8)
    expect(page.locator("pre").first).to_contain_text(MARKUP)
    advantage = own[0]["reward"] - sum(line["reward"] for line in own) / 8
    expect(page.locator(".member").first).to_contain_text(f"advantage {advantage:+g}")
    page.locator("text=Tokens").first.click()
    expect(page.locator(".turn")).to_have_count(4)
    page.locator(".turns").focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#token")).to_contain_text(f"id {own[0]['output_ids'][0]} ")
    expect(page.locator("#token")).to_contain_text("gap")
    page.locator(".environment span").first.hover()
    expect(page.locator("#token")).to_contain_text("not trained")
    page.click("text=Version >> nth=-1")
    expect(page.locator(".toolbar")).to_contain_text("Versions: 0")
    page.goto(f"{viewer[0]}/#/sample?run=2&line=1")
    expect(page.locator(".note")).to_contain_text("--tokenizer")


@pytest.mark.slow
def test_it_follows_a_run_and_names_broken_lines(page, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    first, second, *_ = (folder / "samples/000000.jsonl").read_bytes().splitlines(True)
    with viewing(tmp_path) as (url, _):
        page.goto(f"{url}/#/samples")
        (growing := tmp_path / "samples/000003.jsonl").write_bytes(first + b"{]\n" + second[:50])
        expect(page.locator("#count")).to_contain_text("of 73", timeout=30000)
        expect(page.locator(".note")).to_contain_text(
            "1 broken line is left out:\n000003.jsonl, line 2"
        )
        growing.write_bytes(second)  # as a resumed run does
        (tmp_path / "samples/000002.jsonl").unlink()
        expect(page.locator("#count")).to_contain_text("of 49", timeout=30000)


def test_the_trainers_values_are_stored_with_their_tokens(folder):
    for line in lines_of(folder):
        pairs = zip(line["trainer_logprobs"], line["logprobs"], line["loss_mask"], strict=True)
        gaps = [abs(theirs - ours) for theirs, ours, is_trained in pairs if is_trained]
        assert max(gaps) == pytest.approx(line["logprob_gap"], abs=1e-6) and max(gaps) < 1e-3


def test_it_serves_only_its_own_site_and_files(viewer, folder):
    http = viewer[1]
    assert "default-src 'self'" in http.get("/").headers["content-security-policy"]
    for headers in ({"origin": "http://other.test"}, {"host": "other.test"}):
        assert http.get("/api/runs", headers=headers).status_code == 403
    assert http.get("/%2e%2e/app.py").status_code == 404
    for wrong in ({"run": 3}, {"sort": "1; DROP TABLE samples"}, {"step": "x"}):
        assert http.get("/api/samples", params=wrong).status_code == 400
    assert http.get("/api/samples", params={"text": "' OR 1=1 --"}).json()["total"] == 0
    text = next(x["text"] for x in lines_of(folder) if x["text"].isprintable())
    assert http.get("/api/samples", params={"text": text}).json()["total"] >= 1


def test_a_file_that_is_sorted_behind_its_last_line_is_read_again(tmp_path):
    first, second, *rest = (OLD / "samples.jsonl").read_bytes().splitlines(True)
    (path := tmp_path / "samples.jsonl").write_bytes(b"".join([second, first, *rest]))
    with viewing(path) as (_, http):
        (tmp_path / "sorted").write_bytes(b"".join([first, second, *rest]))
        (tmp_path / "sorted").replace(path)
        wait_until(
            lambda: [x["sample"] for x in http.get("/api/samples").json()["rows"][:2]] == [0, 1]
        )
        assert http.get("/api/export").content == path.read_bytes()


def test_a_file_saved_by_another_program_opens_or_is_named(tmp_path):
    line = json.loads((OLD / "samples.jsonl").read_bytes().splitlines()[0])
    line |= {"weight_version": 3, "reward_parts": None, "reward": 0.75, "data": {"id": 2**62 + 1}}
    text = json.dumps(line) + "\n"
    files = [
        text.encode(),
        f"[{text.strip()}]".encode(),
        text.encode("utf-16"),
        gzip.compress(b"{}"),
    ]
    for number, content in enumerate(files):
        (tmp_path / f"{number}.jsonl").write_bytes(content)
    with viewing(*sorted(tmp_path.iterdir())) as (_, http):
        found = http.get("/api/sample", params={"min_reward": ".5 ", "version": "3"}).json()
        assert json.loads(found["data"]) == line["data"]
        runs = http.get("/api/runs").json()["runs"][1:]
        for run, cause in zip(runs, ["JSON array", "UTF-16", "gzip"], strict=True):
            assert len(run["broken"]) == 1 and cause in run["broken"][0]


def test_a_stray_first_line_is_not_taken_for_an_array(tmp_path):
    samples = (OLD / "samples.jsonl").read_bytes()
    (path := tmp_path / "samples.jsonl").write_bytes(b"[INFO] started\n" + samples)
    with viewing(path) as (_, http):
        assert http.get("/api/export").content == samples
        assert http.get("/api/runs").json()["runs"][0]["broken_count"] == 1


def test_a_foreign_folder_is_named(tmp_path, capsys):
    assert main(["view", str(tmp_path)]) == 2 and "is no run" in capsys.readouterr().err
