import itertools

from rollout import SamplingParams
from rollout.frontend.replicas.router import Router
from rollout.protocol.messages import Request
from tests.support.models import random_ids

keys = itertools.count()


def route(router, prompt):
    return router.route(Request(next(keys), prompt, SamplingParams(), 0, 1))


def test_groups_stay_together_and_a_shared_system_prompt_idles_no_replica():
    router, system = Router(replicas=4, pages=1000, batch=256), random_ids(160)
    prompts = [system + random_ids(20, seed) for seed in range(16)]
    homes = [{route(router, prompt) for _ in range(8)} for prompt in prompts]
    assert all(len(home) == 1 for home in homes) and router.loads == [32] * 4


def test_a_later_turn_returns_to_its_prefix():
    router = Router(replicas=3, pages=1000, batch=256)
    prompts = [random_ids(50, s) for s in range(3)]
    requests = [Request(next(keys), prompt, SamplingParams(), 0, 1) for prompt in prompts]
    homes = list(map(router.route, requests))
    for request in requests:
        router.finish(request.key)
    assert (
        [route(router, [*prompt, 1, 2]) for prompt in reversed(prompts)] == homes[::-1] == [2, 1, 0]
    )


def test_a_group_larger_than_a_batch_spreads():
    router = Router(replicas=2, pages=10, batch=16)
    for _ in range(100):
        route(router, [1] * 40)
    assert abs(router.loads[0] - router.loads[1]) <= 16
