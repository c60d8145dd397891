"""Each view in a real browser, on what a real `RunLog` and a real `rollout run` are writing."""

import contextlib
import copy
import json
import math
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import encode, tokenizer
from tests.support.server import Server, wait_until
from tests.support.training import nudge, trainer_logprobs
from tests.support.viewer import line_of, viewing, write_lines
from trainer_bridge import RolloutClient, RolloutStream, RunLog, WeightSync

pytestmark = pytest.mark.slow
expect.set_options(timeout=30000)
MARKUP = "<img src=x onerror=document.title='run'>"
ROWS = [{"prompt": f"{MARKUP} {k}", "level": k, "answer": f"is {k}"} for k in range(3)]
STEPS, DIP = 3000, 1717


async def episode(conversation, row):
    reply = await conversation.generate()
    await conversation.append('[{"name": "not a call"}]\n')
    await conversation.generate()
    return [-0.5, 1, 2 / 3][row["level"]] * (row["level"] == 1 or reply.output_ids[0] % 2)


@pytest.fixture(scope="module")
def live(a, tmp_path_factory):
    """A run that has taken three steps, and takes another when a test asks. Step 1's gap is NaN."""
    path, model = tmp_path_factory.mktemp("one") / "out", copy.deepcopy(a.model)
    path.mkdir()
    options = {"episode": episode, "n": 8, "max_new_tokens": 6, "ignore_eos": True}
    with contextlib.ExitStack() as stack:
        other = long_run(tmp_path_factory.mktemp("two") / "out")
        viewer = stack.enter_context(viewing(path, other))
        client = stack.enter_context(RolloutClient(stack.enter_context(Server(a.path)).url))
        log, sync = stack.enter_context(RunLog(path)), WeightSync(client, model, "tensor")
        stream = stack.enter_context(RolloutStream(client, ROWS, teacher=client, **options))
        run = SimpleNamespace(path=path, other=other, viewer=viewer, steps=0)

        def step():
            batch = stream.next_batch(3)
            for part in batch.micro_batches(5):
                part.compare(trainer_logprobs(model, part) * (math.nan if run.steps == 1 else 1))
            log.evaluation(run.steps, stream.evaluate(ROWS[:2], n=2))
            nudge(model)
            seconds = {"wait_seconds": 1, "train_seconds": 2, "step_seconds": 5}
            log.step(run.steps, batch, sync.push(), loss=0.5, my_own=run.steps, **seconds)
            run.steps += 1

        run.step = step
        for _ in range(3):
            step()
        wait_until(lambda: viewer.total() == 72)
        yield run


def long_run(path):
    """Made up, for what a tiny model does not give: many steps, a large group and chosen tokens."""
    rewards = (0.1 if step == DIP else 0.8 + step % 7 / 500 for step in range(STEPS))
    write_lines(path / "metrics.jsonl", ({"step": k, "reward": x} for k, x in enumerate(rewards)))
    write_lines(
        path / f"samples/{DIP:06}.jsonl", [line_of(sample=k, reward=k % 2) for k in range(300)]
    )
    text = "שלום עולם!\n" + "A long line of text.\n" * 120
    logprobs = [-0.01] * len(encode(text))
    logprobs[30], logprobs[40], logprobs[2000] = -7, -12, -30
    write_lines(path / "samples/000000.jsonl", [line_of(text, logprobs=logprobs)])
    tokenizer().save_pretrained(path / "model")
    return path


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
        page.on("console", lambda x: x.type == "error" and errors.append(x.text))
        yield page
        assert [each for each in errors if "Failed to load resource" not in str(each)] == []
        assert page.title() == "rollout view" and not page.locator("img").count()


def lines_of(folder):
    files = sorted(folder.glob("samples/*.jsonl"))
    return [json.loads(line) for path in files for line in path.read_bytes().splitlines()]


def figure(page, title):
    card = page.locator(f'[id="chart:{title}"]')
    card.scroll_into_view_if_needed()
    expect(card.locator(".main-svg").first).to_be_attached()
    return card


def place_of(card, step, value):
    return card.locator(".plot").evaluate(
        """(plot, [step, value]) => {
          const { xaxis: x, yaxis: y } = plot._fullLayout, box = plot.getBoundingClientRect();
          return [box.left + x._offset + x.l2p(step), box.top + y._offset + y.l2p(value)];
        }""",
        [step, value],
    )


def test_every_figure_is_drawn_and_a_nan_breaks_its_line(page, live):
    page.goto(f"{live.viewer.url}/#/overview?hide={live.viewer.run(1)}")
    expect(page.locator("#totals")).to_contain_text("NaNlargest gap, not finite in 1 step")
    expect(figure(page, "Reward").locator(".legend")).to_have_text(
        re.compile("eval.*training|training.*eval")
    )
    expect(figure(page, "Where each step's time went, in seconds")).to_contain_text("the rest")
    for title in ("Loss", "my_own", "teacher_kl"):
        figure(page, title)
    gap = figure(page, "Log-probability gap to the trainer")
    assert gap.locator(".plot").evaluate("plot => plot.data[0].y[1]") is None
    expect(gap.locator(".breaks")).to_contain_text("Not finite at step 1 (NaN)")
    gap.locator(".breaks a").click()
    expect(page.locator("tbody tr").first).to_contain_text("NaN")
    page.select_option("[name=evaluation]", "eval")
    expect(page.locator("#count")).to_have_text("1 to 4 of 4")
    with page.expect_download() as download:
        page.click("#export")
    with viewing(download.value.path()) as exported:
        page.goto(exported.url)
        expect(page.locator("tbody tr")).to_have_count(4)


def test_a_dip_opens_in_the_selected_run_and_charts_zoom(page, live):
    page.goto(live.viewer.url)
    labels = [f"{path.parent.name}/out" for path in (live.path, live.other)]
    expect(page.locator("nav option")).to_have_text(labels)
    page.select_option("nav select", label=labels[1])
    expect(page.locator("h1")).to_have_text(labels[1])
    x, y = place_of(reward := figure(page, "Reward"), DIP, 0.6)
    page.mouse.move(x + 2, y)
    expect(reward.locator(".readout")).to_have_text(f"Step {DIP} · {labels[1]} training 0.1")
    page.mouse.click(x + 2, y)
    expect(page.locator("#count")).to_have_text("1 to 50 of 300")
    page.go_back()
    page.get_by_label(labels[0]).click()
    expect(reward.locator(".legend")).to_have_count(0)
    reward.get_by_text("Enlarge").click()
    page.wait_for_function("() => document.querySelector('.large .main-svg')?.clientWidth > 1000")
    page.mouse.move(*place_of(figure(page, "Reward"), 1500, 0.5))
    page.mouse.down()
    page.mouse.move(*place_of(reward, 2000, 0.5), steps=4)
    page.mouse.up()
    expect(page.locator("[name=from]")).to_have_value(re.compile("^1(49|50)"))
    assert reward.locator(".plot").evaluate("plot => plot.data[0].x.length") < 520
    reward.locator("run-chart").focus()
    page.keyboard.press("l")
    page.keyboard.press("Enter")
    expect(page.locator("[name=min_step]")).to_have_value(str(DIP))
    page.locator("tbody a").first.press("Enter")
    expect(page.locator(".member")).to_have_count(50)
    expect(page.locator("#count")).to_have_text("1 to 50 of 300")


def test_solved_is_stated_and_can_be_changed(page, live):
    page.goto(live.viewer.url)
    expect(page.locator("#totals")).to_contain_text("2prompts never solved (reward ≥ 1)")
    page.fill("[name=solved_at]", ".5")
    page.keyboard.press("Enter")
    page.click("text=1prompts never solved (reward ≥ 0.5)")
    expect(page.locator("#count")).to_contain_text(f"of {8 * live.steps}")


def test_filters_matches_neighbours_and_the_export(page, live):
    page.goto(f"{live.viewer.url}/#/samples")
    page.fill("[name=min_step]", "one")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("“Step from” must be a whole number")
    typed = {"min_step": "1", "max_step": "2", "min_reward": "0.667", "max_reward": "0.667"}
    for name, value in (typed | {"text": "NOT A CALL"}).items():
        page.fill(f"[name={name}]", value)
    page.keyboard.press("Enter")
    expected = [line for line in lines_of(live.path)[24:72] if line["reward"] == 2 / 3]
    expect(page.locator("mark")).to_have_text(["not a call"] * len(expected))
    with page.expect_download() as download:
        page.click("#export")
    exported = list(map(json.loads, download.value.path().read_bytes().splitlines()))
    assert [x | {"step": 0, "group": 0} for x in exported] == [
        x | {"step": 0, "group": 0} for x in expected
    ]
    page.locator("td.preview a").first.click()
    expect(page.locator("#place")).to_have_text(f"1 of {len(expected)}")
    page.keyboard.press("n")
    expect(page.locator("h1")).to_contain_text(f"sample {expected[1]['sample']}")
    expect(page.locator("#place")).to_have_text(f"2 of {len(expected)}")


def test_a_group_and_a_sample_down_to_the_token(page, live):
    page.goto(f"{live.viewer.url}/#/samples?prompt=0")
    page.locator("tbody a").first.click()
    own = [line for line in lines_of(live.path)[:24] if line["index"] == 0]
    expect(page.locator(".member")).to_have_count(8)
    expect(page.locator("#prompt")).to_contain_text(MARKUP)
    advantage = own[0]["reward"] - sum(line["reward"] for line in own) / 8
    shown = page.locator(".member span").first.inner_text().split()[-1]
    assert float(shown) == pytest.approx(advantage, abs=1e-3)
    page.get_by_text("Tokens", exact=True).first.click()
    expect(page.locator(".turn")).to_have_count(4)
    expect(page.locator("#turns .beside")).to_contain_text("Expected answeris 0")
    assert not page.locator(".call").count()
    page.locator("#turns").press("ArrowRight")
    value = f"{own[0]['logprobs'][0]:.3g}"
    parts = f"id {own[0]['output_ids'][0]} · sampler {value} .* trainer {value} .* teacher {value} "
    expect(page.locator("#token")).to_contain_text(re.compile(parts))
    page.locator(".environment span").first.hover()
    expect(page.locator("#token")).to_contain_text("not trained")
    page.click(".choices >> text=Version")
    expect(page.locator("#scale")).to_have_text("Versions: 0")


def test_token_colours_and_a_change_of_them(page, live):
    page.goto(f"{live.viewer.url}/#/samples?run={live.viewer.run(1)}")
    page.locator("td.preview a").first.click()
    expect(page.locator("#scale")).to_contain_text("-30")
    spans = page.locator(".model span")
    colours = spans.evaluate_all("all => [30, 40, 2000].map((k) => all[k].style.background)")
    assert len(set(colours)) == 3
    part, newline = (spans.nth(k).bounding_box() for k in (0, 18))
    assert part["width"] > 0 and newline["width"] > 0 and spans.nth(18).text_content() == "\n"
    assert spans.nth(1).bounding_box()["x"] > spans.nth(3).bounding_box()["x"]  # right to left
    page.keyboard.press("e")
    expect(page.locator("#token")).to_contain_text("sampler -30")
    page.locator(".choices >> text=Loss mask").focus()
    top = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator("#scale")).to_contain_text("are trained")
    expect(page.locator(".choices >> text=Loss mask")).to_be_focused()
    assert page.evaluate("scrollY") == top > 500
    page.keyboard.press("e")
    page.keyboard.press("e")
    expect(page.locator("#token")).to_contain_text("sampler -12")


def test_every_view_fits_400_pixels(page, live):
    page.set_viewport_size({"width": 400, "height": 700})
    row = live.viewer.get("samples")["rows"][0]["id"]
    for view in ("overview?", "samples?", f"group?id={row}", f"sample?id={row}"):
        page.goto(f"{live.viewer.url}/#/{view}")
        expect(page.locator("main")).to_have_attribute("data-view", view.partition("?")[0])
        assert page.evaluate("document.documentElement.scrollWidth") <= 400, view


def test_following_and_back_keep_the_scroll_the_focus_and_what_was_typed(page, live):
    page.goto(f"{live.viewer.url}/#/samples")
    page.fill("[name=text]", "half a wor")
    page.evaluate("scrollTo(0, 300)")
    live.step()
    expect(page.locator("#count")).to_contain_text(f"of {24 * live.steps}")
    expect(page.locator("#status")).to_have_text("Following")
    expect(page.locator("[name=text]")).to_be_focused()
    assert page.evaluate("scrollY") == 300
    (link := page.locator("td.preview a").nth(15)).press("Enter")
    expect(page.locator("#turns")).to_be_visible()
    page.go_back()
    expect(link).to_be_focused()
    expect(page.locator("[name=text]")).to_have_value("half a wor")
    assert page.evaluate("scrollY") == 300
    page.press("[name=text]", "Enter")
    expect(page.locator("#count")).to_have_text("No sample matches.")
    page.go_back()
    expect(page.locator("[name=text]")).to_have_value("")  # or it would be applied again
    write_lines(broken := live.path / "samples/000099.jsonl", ["{]"])
    expect(page.locator(".broken")).to_contain_text("1 broken line left out of this count")
    broken.unlink()


SLOW_FIRST = """
import asyncio, os

async def reward(sample, row):
    while row["level"] == 0 and not os.path.exists("go"):
        await asyncio.sleep(0.05)
    return 0
"""


def test_a_link_outlasts_the_sorting_of_a_file_and_another_order_of_runs(page, live, a, tmp_path):
    (tmp_path / "held.py").write_text(SLOW_FIRST)
    write_lines(tmp_path / "rows.jsonl", ROWS)
    (output := tmp_path / "samples.jsonl").touch()
    command = [sys.executable, "-m", "rollout", "run", "--model-path", a.path, "--n=2"]
    command += ["--input=rows.jsonl", "--reward=held:reward", "--max-new-tokens=6"]
    command += ["--output", output]
    with viewing(output, live.other) as viewer, subprocess.Popen(command, cwd=tmp_path) as run:
        try:
            page.goto(f"{viewer.url}/#/samples?min_reward=0")
            expect(page.locator("#count")).to_have_text("1 to 4 of 4")
            page.locator("td.preview a").first.click()
            expect(page.locator("h1")).to_have_text("Prompt #1, sample 0")
        finally:
            (tmp_path / "go").touch()
        assert run.wait() == 0
        expect(page.locator("#place")).to_have_text("3 of 6")
        link, tokens = page.url.partition("#")[2], page.locator(".model").text_content()
    expect(page.locator("#status")).to_contain_text("Not following")
    with viewing(live.other, output) as viewer:
        page.goto(f"{viewer.url}/#{link}")
        assert page.locator(".model").text_content() == tokens
        page.goto(f"{viewer.url}/#/samples?run={live.viewer.run()}")
        expect(page.locator(".note")).to_contain_text("was not started with")


def test_the_trainers_values_are_stored_with_their_tokens(live):
    for line in lines_of(live.path)[:24]:
        pairs = zip(line["trainer_logprobs"], line["logprobs"], line["loss_mask"], strict=True)
        gaps = [abs(theirs - ours) for theirs, ours, is_trained in pairs if is_trained]
        assert max(gaps) == pytest.approx(line["logprob_gap"], abs=1e-6) and max(gaps) < 1e-3
