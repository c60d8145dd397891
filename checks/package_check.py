"""Install a built wheel and a git URL into new environments, and use each from another folder.

    python -m checks.package_check

Each is tried without the extras and then with them. Both hold the last commit, not later edits.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from checks.manual import tutorial

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
ENVIRONMENT |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
PROBE = """
import importlib.resources, sys, rollout, trainer_bridge
for package in (rollout, trainer_bridge):
    assert package.__file__.startswith(sys.prefix), package.__file__
    assert importlib.resources.files(package).joinpath("py.typed").is_file()
    [getattr(package, name) for name in package.__all__]
"""


def run(folder: Path, *command: object, status: int = 0) -> str:
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    if done.returncode != status:
        raise SystemExit(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stderr


def check_viewer(programs: Path, folder: Path) -> None:
    command = [programs / "rollout", "view", "out", "out.jsonl", "--port", "0"]
    own = ENVIRONMENT | {"XDG_CACHE_HOME": str(folder)}
    with subprocess.Popen(
        command, cwd=folder, env=own, stdout=subprocess.PIPE, text=True
    ) as viewer:
        try:
            url = viewer.stdout.readline().split()[-1]
            for path in ("", "main.js", "style.css", "plotly.js", "api/overview"):
                httpx.get(f"{url}/{path}", trust_env=False).raise_for_status()
        finally:
            viewer.terminate()


def exercise(programs: Path, folder: Path, has_extras: bool) -> None:
    folder.mkdir()
    run(folder, programs / "python", "-c", PROBE)
    (folder / "in.jsonl").write_text('{"prompt": "The sky is"}\n')
    sample = [programs / "rollout", "run", "--model-path", MODEL, "--max-new-tokens", "8"]
    sample += ["--input", "in.jsonl", "--output", "out.jsonl"]
    if has_extras:
        run(folder, programs / "python", "-c", "import deepspeed, ray")
        run(folder, *sample, "--wandb")
        before, after = tutorial.follow(programs, folder, ENVIRONMENT)
        assert before < after, (before, after)
    else:
        assert "`train` extra" in run(folder, *sample, "--wandb", status=2)
        fleet = "import trainer_bridge; trainer_bridge.RayFleet(1, 'model')"
        assert "`ray` extra" in run(folder, programs / "python", "-c", fleet, status=1)
        run(folder, *sample)
    line = json.loads((folder / "out.jsonl").read_text().splitlines()[0])
    if has_extras:
        check_viewer(programs, folder)
    else:
        assert "`view` extra" in run(folder, programs / "rollout", "view", "out.jsonl", status=2)

    serve = [programs / "rollout", "serve", "--model-path", MODEL, "--port", "0"]
    with subprocess.Popen(
        serve, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            params = {"max_new_tokens": 8, "sampling_seed": line["sampling_seed"]}
            body = {"text": "The sky is", "sampling_params": params}
            reply = httpx.post(f"{url}/generate", json=body, trust_env=False, timeout=120).json()
            assert reply["output_ids"] == line["output_ids"], reply
        finally:
            server.terminate()
    assert server.returncode == 0


def main() -> None:
    pins = (ROOT / "constraints.txt").read_text().split()
    torch = next(pin for pin in pins if pin.startswith("torch=="))
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run(work, "git", "clone", ROOT, "source")
        run(work, sys.executable, "-m", "build", "--outdir", work, "source")
        urls = {"wheel": next(work.glob("*.whl")).as_uri(), "git": f"git+file://localhost{ROOT}"}
        for kind, url in urls.items():
            run(work, sys.executable, "-m", "venv", kind)
            programs = work / kind / "bin"
            run(work, programs / "pip", "install", torch)
            for extras in ("", "[train,ray,view]"):
                run(work, programs / "pip", "install", f"rollout{extras} @ {url}")
                exercise(programs, work / f"use-{kind}-{len(extras)}", bool(extras))
                print(f"ok: rollout{extras} from {kind}", flush=True)


if __name__ == "__main__":
    main()
