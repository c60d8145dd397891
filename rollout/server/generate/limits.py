"""The limits of one call, checked before anything is tokenised or copied for each sample."""

from typing import Any

from msgspec import json

from rollout.errors import InvalidInput
from rollout.frontend.frontend import Frontend
from rollout.protocol.settings import Settings
from rollout.server.generate.body import GenerateBody, is_nested


def _count_prompts(body: GenerateBody) -> int:
    if isinstance(body.text, list):
        return len(body.text)
    if body.input_ids and is_nested(body.input_ids):
        return len(body.input_ids)
    return len(body.input_embeds) if body.input_embeds and is_nested(body.input_embeds[0]) else 1


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _count_samples(body: GenerateBody, settings: Settings) -> int:
    """Refuses what is past a limit. Values of a wrong type are left for the readers to name."""

    def check(field: str, amount: int, limit: str) -> None:
        if amount > (most := getattr(settings, limit)):
            flag = "--" + limit.replace("_", "-")
            raise InvalidInput(f"{field}: {amount} is above the limit of {most} ({flag})")

    check("the number of prompts", prompts := _count_prompts(body), "max_batch_size")
    check("top_logprobs_num", max(_each(body.top_logprobs_num), default=0), "max_top_logprobs")
    # What a batch's prompts share is copied for each, so it counts as if it were written out.
    shared = [body.sampling_params] if isinstance(body.sampling_params, dict) else []
    ids = [] if is_nested(body.token_ids_logprob) else body.token_ids_logprob
    size = prompts * len(json.encode([shared, ids]))
    check("the bytes of what the prompts share, times their number", size, "max_body_bytes")
    n = 1
    for params in _each(body.sampling_params)[:prompts]:
        if isinstance(params.get("n"), int):
            check("sampling_params.n", n := max(n, params["n"]), "max_n")
        for name in ("stop", "stop_regex"):
            stops, field = _each(params.get(name)), f"sampling_params.{name}"
            check(f"the number of {field}", len(stops), "max_stop_strings")
            longest = max((len(stop) for stop in stops if isinstance(stop, str)), default=0)
            check(f"the length of {field}", longest, "max_stop_length")
    return prompts * n


def admit(frontend: Frontend, body: GenerateBody) -> None:
    frontend.require_serving()
    frontend.require_room(_count_samples(body, frontend.settings))
