"""Random control calls against a real server, beside a model of what the docs say they do."""

import copy
import functools
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support.models import gap, logprobs_of, random_ids
from tests.support.server import background, pairs

pytestmark = pytest.mark.slow

PROMPT = random_ids(40)
TAGS = st.sets(st.sampled_from(["weights", "kv_cache", "cuda_graph"]), min_size=1)
MOSTLY = st.sampled_from([True] * 5 + [False])


@dataclass
class Transaction:
    kind: str
    staged: dict = field(default_factory=dict)  # from a half of the weights to a checkpoint
    has_failed: bool = False


class Control(RuleBasedStateMachine):
    def __init__(self, server, checkpoints, half_of, oracle):
        super().__init__()
        self.server, self.half_of, self.oracle = server, half_of, oracle
        server.reset(checkpoints[0].path)
        self.live, self.version, self.switches = [0, 0], "a", server.info()["totals"]["switches"]
        self.is_paused, self.released, self.open, self.held = False, set(), None, []
        self.gathering_has_failed = False

    def expect(self, status, route, **body):
        response = self.server.post(route, **body)
        assert response.status_code == status, response.text

    def switch(self, staged):
        self.live = [staged.get(half, old) for half, old in enumerate(self.live)]
        self.switches += 1
        self.version, self.open = str(self.switches), None
        self.gathering_has_failed = False

    def is_open(self, kind):
        return self.open is not None and self.open.kind == kind

    @rule()
    def generate(self):
        if self.is_paused or self.released:
            self.held.append(self.server.start_held(PROMPT, max_new_tokens=3))
        else:
            self.held.append(background.submit(self.server.generate, PROMPT, max_new_tokens=3))

    @rule(mode=st.sampled_from(["abort", "retract", "in_place"]))
    def pause(self, mode):
        self.expect(200, "/pause_generation", mode=mode)
        self.is_paused = True
        if self.is_open("implicit") and self.open.has_failed:
            self.open = None

    @rule(partial=st.booleans())
    def unpause(self, partial=False):
        if self.is_open("implicit"):
            self.open.has_failed |= len(self.open.staged) < 2 and not partial
            if self.open.has_failed:
                return self.expect(400, "/continue_generation", partial=partial)
        self.expect(200, "/continue_generation", partial=partial)
        self.is_paused = False
        if self.is_open("implicit"):
            self.switch(self.open.staged)

    @rule(pause=st.booleans())
    def interrupt_and_flush(self, pause):
        assert self.server.ok("/interrupt", pause=pause) == {"num_interrupted_requests": 0}
        self.expect(200, "/flush_cache")
        self.is_paused |= pause

    @rule(tags=TAGS, release=st.booleans())
    def move_memory(self, tags, release):
        tags = tags if release else tags | self.released - {"cuda_graph"}
        self.expect(
            200, f"/{'release' if release else 'resume'}_memory_occupation", tags=sorted(tags)
        )
        self.released = self.released | tags if release else self.released - tags

    @rule()
    def begin(self):
        if self.open and not self.open.has_failed:
            return self.expect(409, "/begin_weight_update")
        self.expect(200, "/begin_weight_update")
        self.open = Transaction("explicit")

    @rule(half=st.integers(0, 1), source=st.integers(0, 1), is_native=st.booleans(), is_good=MOSTLY)
    def bucket(self, half, source, is_native, is_good):
        tensors = self.half_of(source, half) | ({} if is_good else {"unknown": torch.ones(1)})
        if is_native:
            status = self.server.upload(tensors, partial=True).status_code
        else:
            status = self.server.upload(tensors, "/update_weights_from_tensor").status_code
        if self.open is None and not is_native:
            self.open = Transaction("gathering")
        if self.is_open("gathering") and self.is_paused and not is_native:
            self.open.kind = "implicit"

        if self.open is None:
            assert status == (200 if is_good else 400)
            if is_good:
                self.switch({half: source})
        elif self.open.has_failed:
            assert status == 400
        elif is_native and not self.is_open("explicit"):
            assert status == 409
        elif self.is_open("gathering"):
            self.gathering_has_failed |= not is_good or half in self.open.staged
            assert status == (400 if self.gathering_has_failed else 200)
            self.open.staged[half] = source
            if self.gathering_has_failed:
                self.open = None
            elif len(self.open.staged) == 2:
                self.switch(self.open.staged)
        else:
            self.open.has_failed = not is_good or half in self.open.staged
            self.open.staged[half] = source
            assert status == (400 if self.open.has_failed else 200)

    @rule(partial=MOSTLY, switches=MOSTLY)
    def end(self, partial, switches):
        body = {"partial": partial, "check_only": not switches}
        if not self.is_open("explicit"):
            return self.expect(400, "/end_weight_update", **body)
        if self.open.has_failed or len(self.open.staged) < (1 if partial else 2):
            self.open = None
            return self.expect(400, "/end_weight_update", **body)
        self.expect(200, "/end_weight_update", **body)
        if switches:
            self.switch(self.open.staged)

    @rule()
    def abort(self):
        self.expect(200, "/abort_weight_update")
        self.open, self.gathering_has_failed = None, False

    @invariant()
    def the_server_agrees(self):
        while self.held and not (self.is_paused or self.released):
            reply = self.held.pop().result()
            ids, values = pairs(reply)
            assert reply["meta_info"]["weight_version"] == self.version
            assert ids and gap(values, logprobs_of(self.oracle(*self.live), PROMPT, ids)) < 1e-4
        info = self.server.info()
        state = "released" if self.released else "paused" if self.is_paused else "serving"
        assert (info["state"], set(info["released"])) == (state, self.released)
        assert (info["weight_version"], info["num_held_reqs"]) == (self.version, len(self.held))
        update = info["weight_update"]
        assert (update and (update["kind"], bool(update["failure"]))) == (
            self.open and (self.open.kind, self.open.has_failed)
        )

    def teardown(self):
        self.abort()
        self.unpause()
        self.move_memory({"cuda_graph"}, release=False)
        self.generate()
        self.the_server_agrees()


def test_any_order_of_control_calls(server, a, b):
    def half_of(source, half):
        return dict(list((a, b)[source].weights.items())[half::2])

    @functools.cache
    def oracle(first, second):
        model = copy.deepcopy(a.model)
        model.load_state_dict(half_of(first, 0) | half_of(second, 1))
        return model

    run_state_machine_as_test(
        lambda: Control(server, (a, b), half_of, oracle),
        settings=settings(max_examples=60, stateful_step_count=40),
    )
