"""The viewer on a made-up run, in a real browser: times, and the server's peak memory.

python benchmarks/view.py [--samples 100000]

Each sample has 1,000 tokens of random words, and the first has 32,000. It needs chromium.
"""

import argparse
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

from rollout.view.tokens import load_tokenizer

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
    rng, tokenizer = np.random.default_rng(0), load_tokenizer(MODEL)

    def output(length):
        ids = rng.integers(200, 4000, length).tolist()
        logprobs = (-rng.exponential(1, length).astype("f4")).tolist()
        return {"output_ids": ids, "logprobs": logprobs, "text": tokenizer.decode(ids)}

    outputs, metrics = [output(1000) for _ in range(PER_STEP)], []
    (folder / "samples").mkdir()
    for step in range(samples // PER_STEP):
        shared = {"format_version": 1, "prompt_ids": [300] * 100, "finish_reason": "stop"}
        shared |= {"sampling_seed": 0, "weight_version": str(step), "data": {}}
        lines = [
            shared | each | {"index": k // 10, "sample": k % 10, "reward": rng.random()}
            for k, each in enumerate(outputs)
        ]
        for k, line in enumerate(lines):  # so that no text is stored twice
            line["text"] = f"{step} {k} {line['text']}"
        lines[0] |= output(32000) if step == 0 else {}
        content = msgspec.json.Encoder().encode_lines(lines)
        (folder / f"samples/{step:06}.jsonl").write_bytes(content)
        metrics.append({"step": step, "reward": rng.random(), "length_mean": 1000})
    (folder / "metrics.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(metrics))


def measure(page, url, began):
    def show(what, address, selector):
        start = time.perf_counter()
        page.goto(f"{url}/#/{address}")
        page.wait_for_selector(selector)
        print(f"{what}: {time.perf_counter() - start:.2f} s", flush=True)

    page.goto(url)
    page.wait_for_selector(".scatterlayer .trace", state="attached")
    print(f"the curves, from the command's start: {time.perf_counter() - began:.2f} s")
    page.goto("about:blank")
    while not httpx.get(f"{url}/api/runs", trust_env=False).json()["is_ready"]:
        time.sleep(0.2)
    print(f"indexed after {time.perf_counter() - began:.1f} s")
    show("the overview, in a new page", "overview", ".barlayer .trace")
    show("a filter by reward", "samples?min_reward=0.5&sort=reward", "#count")
    show("a filter by text", "samples?text=no such words", "text=No sample matches")
    show("a sample of 32,000 tokens", "sample?step=0&line=1", ".turns")
    frames = page.evaluate(SCROLL)
    print(f"frames while scrolling: median {frames[100]:.0f} ms, 95% within {frames[190]:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        write_run(Path(folder), parser.parse_args().samples)
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        command = [
            sys.executable,
            "-m",
            "rollout",
            "view",
            folder,
            "--port=0",
            "--tokenizer",
            MODEL,
        ]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
            try:
                measure(page, viewer.stdout.readline().split()[-1], began)
                status = Path(f"/proc/{viewer.pid}/status").read_text()
                print(f"peak memory: {int(status.split('VmHWM:')[1].split()[0]) / 1e3:.0f} MB")
            finally:
                viewer.terminate()


if __name__ == "__main__":
    main()
