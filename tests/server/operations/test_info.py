"""What trainers and operators read."""

import time

from prometheus_client.parser import text_string_to_metric_families


def test_info_and_its_old_aliases(server, a):
    assert server.get("/get_model_info") == server.get("/model_info")
    assert server.get("/model_info")["model_path"] == a.path
    assert server.get("/v1/models")["data"][0]["max_model_len"] == 65536
    info = server.get("/get_server_info")
    assert (info["state"], info["tp_size"], info["enable_memory_saver"]) == ("serving", 1, False)
    assert info["kv_pages"] == {"total": 16384, "free": 16384, "cached": 0, "in_use": 0}
    assert "/generate" in server.get("/openapi.json")["paths"]


def test_a_pause_says_since_when_and_stays_healthy(server):
    before = time.time()
    server.ok("/pause_generation")
    since = server.info()["paused_since"]
    server.ok("/pause_generation", mode="in_place")
    assert (server.info()["state"], server.info()["paused_since"]) == ("paused", since)
    assert before <= since <= time.time()
    for route in ("/health", "/health_generate"):
        assert server.http.request("GET", route, json={}).status_code == 200


def test_metrics_parse_for_prometheus_and_for_areal(server):
    server.start_endless([5] * 40)
    text = server.http.get("/metrics").text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert families["sglang:generation_tokens"].samples[0].value > 0

    def gauge(name):
        return float(next(line for line in text.split("\n") if line.startswith(name)).split(" ")[1])

    assert gauge("sglang:num_running_reqs") == 1 and gauge("sglang:num_used_tokens") > 40


def test_a_server_is_its_own_router(server):
    server.ok("/workers", url=server.url, worker_type="regular")
    (worker,) = server.get("/workers")["workers"]
    assert worker["url"] == server.url
    assert server.post("/workers", url="http://127.0.0.1:1").status_code == 400
    assert server.http.delete(f"/workers/{worker['id']}").status_code == 200
