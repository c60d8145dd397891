"""The viewer on a made-up run, in a real browser: times, and the server's peak memory.

python benchmarks/view.py [--samples 100000]

Each sample has 1,000 tokens of random words, and the first has 32,000. It needs chromium.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import msgspec
import numpy as np
from playwright.sync_api import sync_playwright
from serving import MODEL

from rollout.text.source import TokenizerSource, note_tokenizer

PER_STEP = 500
SCROLL = """async () => {
  const frames = [];
  for (let last = performance.now(); frames.length < 200; scrollBy(0, 60)) {
    await new Promise(requestAnimationFrame);
    frames.push(-last + (last = performance.now()));
  }
  return frames.sort((a, b) => a - b);
}"""


def write_run(folder, samples):
    rng, tokenizer = np.random.default_rng(0), TokenizerSource(MODEL).load()
    words = [k for k in range(300, 4200) if tokenizer.decode([k]).isascii()]

    def output(length):
        ids = rng.choice(words, length).tolist()
        logprobs = (-rng.exponential(1, length).astype("f4")).tolist()
        return {"output_ids": ids, "logprobs": logprobs, "text": tokenizer.decode(ids)}

    outputs, metrics = [output(1000) for _ in range(PER_STEP)], []
    for each in outputs:  # its first token changes with the step
        each["text"] = tokenizer.decode(each["output_ids"][1:])
    (folder / "samples").mkdir(parents=True)
    note_tokenizer(folder, TokenizerSource(MODEL))
    for step in range(samples // PER_STEP):
        shared = {"format_version": 1, "finish_reason": "stop"}
        shared |= {"sampling_seed": 0, "weight_version": str(step), "data": {}}
        lines = [
            shared
            | each
            | {"index": (step * 50 + k // 10) % 20000, "sample": k % 10, "reward": rng.random()}
            for k, each in enumerate(outputs)
        ]
        for k, line in enumerate(lines):  # so that no text is stored twice
            line["prompt_ids"] = outputs[k // 10]["output_ids"][:100]
            line["output_ids"] = [first := words[step % len(words)], *line["output_ids"][1:]]
            line["text"] = tokenizer.decode([first]) + line["text"]
        lines[0] |= output(32000) if step == 0 else {}
        content = msgspec.json.Encoder().encode_lines(lines)
        (folder / f"samples/{step:06}.jsonl").write_bytes(content)
        metrics.append({"step": step, "reward": rng.random(), "length_mean": 1000})
    (folder / "metrics.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(metrics))


FILTERS = {
    "a filter by reward, sorted": "min_reward=0.5&sort=reward",
    "a range of steps": "min_step=10&max_step=1000",
    "groups with no signal": "trouble=no_signal",
    "prompts never solved": "trouble=never_solved",
    "a text that no sample has": "text=no such words",
    "a text that all have": "text=the",
    "two letters that none has": "text=§q",
    "the last page, sorted by version": "sort=version&page=1000000",
}


@contextlib.contextmanager
def started(page, folder, which):
    command = [sys.executable, "-m", "rollout", "view", folder / "run", "--port=0"]
    environment, began = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as viewer:
        try:
            page.goto(url := viewer.stdout.readline().split()[-1])
            page.wait_for_selector(".scatterlayer .trace", state="attached")
            print(f"{which} start: the curves after {time.perf_counter() - began:.1f} s")
            page.goto("about:blank")
            while httpx.get(f"{url}/api/runs", trust_env=False).json()[0]["progress"] is not None:
                time.sleep(0.1)
            print(f"{which} start: all samples after {time.perf_counter() - began:.1f} s")
            yield url
            status = Path(f"/proc/{viewer.pid}/status").read_text()
            print(f"peak memory: {int(status.split('VmHWM:')[1].split()[0]) / 1e3:.0f} MB")
        finally:
            viewer.terminate()


def measure(page, url):
    def show(what, address, selector):
        page.goto(f"{url}/#/group")  # an empty view
        page.wait_for_selector("main[data-view=group]")
        start = time.perf_counter()
        page.goto(f"{url}/#/{address}")
        page.wait_for_selector(selector)
        print(f"{what}: {time.perf_counter() - start:.2f} s", flush=True)

    show("the overview", "overview", ".barlayer .trace")
    for what, search in FILTERS.items():
        show(what, f"samples?{search}", "#count")
    longest = httpx.get(f"{url}/api/samples?min_length=32000", trust_env=False).json()["rows"][0]
    show("a sample of 32,000 tokens", f"sample?id={longest['id']}", "#turns")
    frames = page.evaluate(SCROLL)
    print(f"frames while scrolling: median {frames[100]:.0f} ms, 95% within {frames[190]:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as name, sync_playwright() as driver:
        write_run((folder := Path(name)) / "run", parser.parse_args().samples)
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with started(page, folder, "first"):
            size = sum(path.stat().st_size for path in folder.glob("cache/**/*.*"))
            print(f"the index: {size / 1e9:.2f} GB")
        with started(page, folder, "second") as url:
            measure(page, url)


if __name__ == "__main__":
    main()
