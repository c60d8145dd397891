"""Sessions, and what operators use."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import encode, random_ids
from tests.support.server import pairs, wait_until

PROMPT = random_ids(40)
FIXED = {"max_new_tokens": 10, "ignore_eos": True, "sampling_seed": 1}


def test_sessions_go_on_from_earlier_requests_also_after_an_update(server, server_b, b):
    session = server.ok("/open_session", capacity_of_str_len=1000)

    def turn(prompt, rid, **params):
        fields = {
            "rid": rid,
            "session_params": {"id": session} | params.pop("on", {}),
            "return_prompt_token_ids": True,
        }
        return server.generate(prompt, fields, **FIXED)

    first = turn(PROMPT, "1")
    second = turn("more", "2", on={"rid": "1"})
    assert second["prompt_token_ids"] == PROMPT + first["output_ids"] + encode("more")
    assert second["meta_info"]["cached_tokens"] == 48
    assert turn([9], "3", on={"rid": "1", "drop_previous_output": True})["prompt_token_ids"] == [
        *PROMPT,
        9,
    ]
    server.ok("/update_weights", model_path=b.path)
    after = turn([9], "4", on={"rid": "1", "offset": 45, "replace": True})
    assert after["meta_info"]["cached_tokens"] == 0
    assert pairs(after) == pairs(server_b.generate([*PROMPT, *first["output_ids"][:5], 9], **FIXED))
    replaced = server.body([9], {"session_params": {"id": session, "rid": "2"}})
    assert "no finished request" in server.post("/generate", **replaced).text
    server.ok("/close_session", session_id=session)
    assert "no session" in server.post("/generate", **replaced).text


def test_sessions_are_bounded(server):
    server.ok("/open_session", timeout=1e-6)  # an expired one takes no room
    statuses = [server.post("/open_session", session_id=name).status_code for name in "aabcd"]
    assert statuses == [200, 400, 200, 200, 400]
    for name in "abc":
        server.ok("/close_session", session_id=name)


def test_vertex(server):
    body = {"instances": [{"text": "a"}, {"text": "b"}], "parameters": {"sampling_params": FIXED}}
    texts = [each["text"] for each in server.ok("/vertex_generate", **body)["predictions"]]
    assert texts == [server.generate(text, **FIXED)["text"] for text in "ab"]
    assert server.ok("/vertex_generate", instances=[]) == []


def test_auto_truncation(a):
    from tests.support.server import Server

    with Server(
        a.path, "--allow-auto-truncate", "--context-length", "45", "--log-requests"
    ) as server:
        assert len(server.generate(PROMPT, **FIXED)["output_ids"]) == 5
        reply = server.generate(PROMPT * 2, {"return_prompt_token_ids": True}, **FIXED)
        assert reply["prompt_token_ids"] == (PROMPT * 2)[:44] and "44 in, 1 out" in server.log()
        assert "--profile-dir" in server.post("/start_profile").text


def test_profiles_stay_in_their_folder(server):
    for outside in ("..", "/tmp"):
        assert server.post("/start_profile", output_dir=outside).status_code == 400
    assert server.post("/start_profile", profile_prefix="../x").status_code == 400
    server.ok("/start_profile", num_steps=3, output_dir="a")
    assert server.post("/start_profile").status_code == 400
    server.generate(PROMPT, **FIXED)
    (trace,) = wait_until(lambda: list(server.traces.glob("a/*.trace.json")))
    events = [(e.get("cat"), e.get("name")) for e in json.loads(trace.read_text())["traceEvents"]]
    assert events.count(("user_annotation", "rollout.step")) == 3
    assert server.post("/stop_profile").status_code == 400
    server.ok("/start_profile")
    server.ok("/stop_profile")
    assert len(list(server.traces.glob("*.trace.json"))) == 1


def test_scheduler_settings_change_while_it_runs(server):
    assert server.ok("/set_internal_state", server_args={"max_running_requests": 2}) == [True]
    server.start_endless(PROMPT, n=5)
    assert (server.info()["num_running_reqs"], server.info()["max_running_requests"]) == (2, 2)
    wait_until(lambda: "2 running, 3 queued" in server.log())
    for bad in ({"max_running_requests": 257}, {"dtype": 1}):
        assert server.post("/set_internal_state", server_args=bad).status_code == 400
    server.ok("/set_internal_state", server_args={"max_running_requests": 256})
    wait_until(lambda: server.info()["num_running_reqs"] == 5)


def test_logged_text_cannot_forge_a_line(server):
    server.ok("/configure_logging", log_requests=True, log_requests_level=3)
    server.generate("a\nFORGED \x1b[2J", {"rid": "b\nFORGED"}, **FIXED)
    server.ok("/configure_logging", log_requests=False)
    server.generate("unlogged", **FIXED)
    log = server.log()
    assert log.count("FORGED") == 2 and not any(s in log for s in ("\nFORGED", "\x1b", "unlogged"))


def test_metrics_and_titles(server):
    server.generate(PROMPT, **FIXED)
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert (
        values["sglang:e2e_request_latency_seconds_sum"] > 0
        and values["rollout:update_stall_seconds_sum"] > 0
    )
    assert "rollout:preemptions_total" in values
    assert " ".join(server.worker.cmdline()).startswith("rollout::engine replica 0 rank 0")


def test_openapi_types_every_body(server):
    spec = server.get("/openapi.json")
    untyped = {
        path
        for path, item in spec["paths"].items()
        if "post" in item and "requestBody" not in item["post"]
    }
    bodiless = {
        "flush_cache",
        "abort_weight_update",
        "stop_profile",
        *("pause", "resume", "sleep", "wake_up", "reset_prefix_cache", "start_weight_update"),
    }
    assert untyped == {f"/{name}" for name in bodiless}
    names = {text.split('"')[0] for text in json.dumps(spec).split("#/components/schemas/")[1:]}
    assert {"GenerateBody", "ChatBody"} <= names <= spec["components"]["schemas"].keys()
