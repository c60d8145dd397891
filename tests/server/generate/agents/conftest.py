import openai
import pytest

from tests.support.models import TEMPLATE, TOOL_TEMPLATE, tokenizer
from tests.support.server import Server

PREAMBLE = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{{ mood }}"
CALLS = (
    "{% for m in messages %}{% for c in m.tool_calls or [] %}"
    "({{ c.function.arguments.city }}){% endfor %}{% endfor %}"
)
CHECKS_IDS = (
    "{% for m in messages %}{% for c in m.tool_calls or [] %}"
    "{% if c.id | length != 9 or not c.id.isalnum() %}{{ raise_exception('a bad id') }}{% endif %}"
    "{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="package")
def _agent_server(a, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(PREAMBLE + CALLS + TEMPLATE)
    flags = [
        "--tokenizer-path",
        folder,
        "--tool-call-parser",
        "qwen",
        "--reasoning-parser",
        "qwen3",
    ]
    flags += [
        "--logit-processors",
        *(f"{n}=tests.server.generate.agents.processors:{n}" for n in ("recite", "broken")),
    ]
    flags += ["--max-sessions", "3", "--profile-dir", folder / "traces", "--log-interval", "0.2"]
    with Server(a.path, *flags) as running:
        running.traces = folder / "traces"
        yield running


@pytest.fixture
def server(_agent_server, a):
    _agent_server.reset(a.path)
    return _agent_server


@pytest.fixture
def api(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="package")
def reasoning_server(a, tmp_path_factory):
    """Its template opens the reasoning, and checks call ids as Mistral's does."""
    folder = tmp_path_factory.mktemp("reasoner")
    tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(CHECKS_IDS + TOOL_TEMPLATE + "<think>{{ '\\n' }}")
    flags = ["--tool-call-parser", "mistral", "--reasoning-parser", "qwen3"]
    flags += ["--logit-processors", "recite=tests.server.generate.agents.processors:recite"]
    with Server(a.path, "--tokenizer-path", folder, *flags) as running:
        yield running
