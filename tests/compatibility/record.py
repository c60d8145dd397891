"""Record a release. Run it in a checkout of that release, with this folder copied there:

python -m tests.compatibility.record tests/compatibility/releases/COMMIT
"""

import json
import sys
import tempfile
from pathlib import Path

from rollout import Settings
from rollout.frontend.model import resolve_model
from tests.compatibility import replies, stored, surface

CONFIG = """format_version: 1
load-format: dummy
threads: 1
input: prompts.jsonl
n: 2
seed: 5
max_new_tokens: 4
temperature: 0.7
reward: numeric
"""


def config_digest(folder, family):
    """Sample files hold it, and a run goes on only under the same."""
    settings = Settings(model_path=surface.write_model(folder, family), load_format="dummy")
    return resolve_model(settings).config_digest


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))


def write_table(path, table):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(release, scratch):
    release.mkdir(parents=True)
    write_table(release / "python.json", surface.python_names())
    write_table(release / "flags.json", surface.flags())
    bits = {family: surface.sampled_bits(scratch, family) for family in surface.FAMILIES}
    write_table(release / "bits.json", bits)
    digests = {family: config_digest(scratch, family) for family in (*surface.FAMILIES, "gemma2")}
    write_table(release / "digests.json", digests)
    with replies.start_server(scratch) as server:
        write_table(release / "routes.json", surface.routes(server))
        write_lines(release / "generation.jsonl", replies.generation_replies(server, scratch))
        positions = stored.train(server.url, release / "log", range(4))
        write_table(release / "position.json", positions[1])
    write_lines(release / "embedding.jsonl", replies.embedding_replies(scratch))
    write_lines(release / "prompts.jsonl", stored.ROWS[:3])
    (release / "run.yaml").write_text(CONFIG)
    stored.run_offline(release / "run.yaml", str(scratch), "samples.jsonl")
    stored.run_agent_row(release / "run.yaml", scratch, "agent_samples.jsonl")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(sys.argv[1]).absolute(), Path(folder))
