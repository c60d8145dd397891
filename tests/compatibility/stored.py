"""Short runs that leave the files which users keep."""

import json
import subprocess
import sys
from pathlib import Path

from tests.compatibility import surface
from trainer_bridge import RolloutClient, RolloutStream, RunLog

ROWS = [{"prompt": f"{number} + 1 =", "answer": number + 1} for number in range(5)]


def run_offline(config, model, output, *flags):
    """The config file names its input relative to itself."""
    command = [sys.executable, "-m", "rollout", "run", "--config", config.name]
    command += ["--model-path", model, "--output", output, *flags]
    result = subprocess.run(command, cwd=config.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_agent_row(config, folder, output):
    """A row with tools, a role that the template skips, and arguments as JSON text."""
    model = surface.write_model(folder, "llama")
    Path(model, "chat_template.jinja").write_text(
        "{{ tools }}{% for m in messages if m.role != 'human' %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [{"role": "human", "content": "Add."}, {"role": "assistant", "tool_calls": [call]}]
    source = folder / "agent.jsonl"
    source.write_text(json.dumps({"messages": messages, "tools": [{"name": "f"}], "answer": 1}))
    run_offline(config, model, output, "--input", source)


def train(url, folder, steps, position=None):
    """Logs these steps, and returns the stream's position after each."""
    options = {"n": 2, "seed": 11, "max_new_tokens": 3, "position": position}
    with (
        RolloutClient(url) as client,
        RolloutStream(client, ROWS, "numeric", **options) as stream,
        RunLog(folder, resume_at=steps.start or None) as log,
    ):
        positions = []
        for step in steps:
            log.step(step, stream.next_batch(groups=2), loss=0.5)
            positions.append(stream.position())
        return positions
