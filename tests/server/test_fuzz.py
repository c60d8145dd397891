"""schemathesis makes calls from our OpenAPI description, valid and not. None may get a 500."""

import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.support.server import Server

pytestmark = pytest.mark.slow

JOIN = "/init_weights_update_group"
# Few made-up bodies hold a usable prompt, so half of the calls get one, and reach the engine.
PROMPTS = {
    "/generate": {"text": None, "input_ids": [5, 6, 7]},
    "/v1/completions": {"prompt": "an answer"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
}
QUICK = settings(max_examples=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def target(a):
    flags = "--context-length 64 --max-n 8 --weight-update-timeout 0.1 --tool-call-parser hermes"
    with Server(a.path, *flags.split()) as running:
        yield running


@pytest.fixture(scope="module")
def description(target):
    return target.get("/openapi.json")


@pytest.fixture(scope="module")
def closed_port():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        yield own.getsockname()[1]


def operations(description):
    return [each.ok() for each in schemathesis.openapi.from_dict(description).get_all_operations()]


def assert_handled(target, response):
    assert response.status_code < 500, response.content
    assert b'"code":500' not in response.content  # a stream's errors are events
    assert "Traceback" not in target.log()


@pytest.mark.parametrize("mode", [GenerationMode.POSITIVE, GenerationMode.NEGATIVE])
def test_no_call_gets_a_500(target, description, closed_port, a, mode):
    def fuzz(operation):
        @QUICK
        @given(operation.as_strategy(generation_mode=mode), st.booleans())
        def call(case, with_prompt):
            if isinstance(case.body, dict):
                case.body |= PROMPTS.get(operation.path, {}) if with_prompt else {}
                if operation.path == JOIN:  # the server would connect to whatever this names
                    case.body |= {"master_address": "127.0.0.1", "master_port": closed_port}
            elif operation.path == JOIN:
                case.body, case.media_type = [], "application/json"
            assert_handled(target, case.call(base_url=target.url, proxies={"http": None}))
            called.append(operation.path)

        call()

    called = []
    for operation in operations(description):
        bodies = operation.definition.raw.get("requestBody", {}).get("content", {})
        if mode == GenerationMode.POSITIVE or "application/json" in bodies:  # bytes are never wrong
            fuzz(operation)
            target.reset(a.path)
    assert len(set(called)) > 25
    assert target.generate([5], max_new_tokens=1)["output_ids"]


def test_no_sampling_parameters_get_a_500(target, description):
    """`/generate` describes them apart, since it also takes a list of them."""
    schema = {"$ref": "#/components/schemas/SamplingParams"}
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    alone = description | {"paths": {"/p": {"post": {"requestBody": body, "responses": {}}}}}
    accepted = []

    @settings(QUICK, max_examples=150)
    @given(operations(alone)[0].as_strategy(), st.randoms(use_true_random=False))
    def call(case, rng):
        chosen = dict(rng.sample(sorted(case.body.items()), min(len(case.body), 2)))
        response = target.post("/generate", **target.body("a", **{"max_new_tokens": 4} | chosen))
        assert_handled(target, response)
        accepted.append(response.status_code == 200)

    call()
    assert any(accepted) and not all(accepted)
