"""Random traffic on a tiny pool, against a fake runner whose KV shows any mix-up of pages."""

import subprocess
import sys
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rollout.engine.scheduling.core import EngineCore
from rollout.engine.scheduling.kv import window_pages
from rollout.engine.scheduling.kv.snapshots import Snapshots
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.engine.scheduling.speculation import Costs, Speculation
from rollout.errors import InvalidInput
from rollout.protocol.commands import Switch
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import Request
from rollout.protocol.sampling import SamplingParams, uniform
from rollout.runtime.gpu_memory import plan as memory_plan
from tests.support.fake_runner import STOP, FakeRunner, next_token

WINDOW = 10


class RecurrentRunner(FakeRunner):
    """A state is the tokens that it has seen. It must agree with the KV."""

    states = None

    def launch(self, plan):
        results = super().launch(plan)
        self.states = {-1: []} | (self.states or {})
        for chunk in plan:
            assert not any(chunk.state_read in x.state_writes for x in plan if x is not chunk)
            before, end = self.states[chunk.state_read], chunk.start + len(chunk.tokens)
            assert before == [self.kv[self.entry(chunk, p)][0] for p in range(chunk.start)]
            assert len(chunk.state_writes) == 1 + chunk.drafts
            for length, row in enumerate(chunk.state_writes, end - chunk.drafts):
                self.states[row] = (before + chunk.tokens)[:length]
        return results


class WindowedRunner(FakeRunner):
    def __init__(self, budget):
        super().__init__(budget)
        self.window_of, self.window_kv = {}, {}

    def launch(self, plan):
        def place(chunk, position):
            page, offset = self.entry(chunk, position)
            return self.window_of[page], offset

        results = super().launch(plan)
        self.window_of |= dict(pair for chunk in plan for pair in chunk.window_pages or ())
        for chunk in plan:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.window_kv[place(chunk, position)] = token, position
        for chunk in plan:
            for p in range(max(chunk.start + 1 - WINDOW, 0), chunk.start + len(chunk.tokens)):
                assert self.window_kv[place(chunk, p)] == (self.kv[self.entry(chunk, p)][0], p)
        return results


class Traffic(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(6, 14),
        budget=st.sampled_from([3, 20, 200]),
        running=st.sampled_from([2, 100]),
        overlaps=st.booleans(),
        speculates=st.booleans(),
        share=st.sampled_from([True, True, False]),
        side=st.sampled_from([None, "states", "windows"]),
        side_rows=st.sampled_from([3, 5, 30]),
    )
    def start(self, pages, budget, running, overlaps, speculates, share, side, side_rows):
        self.block = window_pages.KEY_BLOCK
        window_pages.KEY_BLOCK = memory_plan.KEY_BLOCK = PAGE_SIZE
        runner, side = {
            None: (FakeRunner, None),
            "states": (RecurrentRunner, Snapshots(side_rows)),
            "windows": (WindowedRunner, window_pages.WindowPages(side_rows, WINDOW)),
        }[side]
        scheduler = Scheduler(pages, budget, running, share, budget != 20, side)
        speculation = Speculation(scheduler, 8, Costs(500, 1000)) if speculates else None
        self.core = EngineCore(runner(budget), scheduler, None, overlaps, None, speculation)
        self.open, self.made, self.kept, self.keys = {}, {}, set(), 0
        self.history, self.switching = [[0] * 40, [0] * 20 + [1] * 20], None

    @rule(data=st.data(), length=st.integers(1, 55), new=st.integers(0, 40), n=st.integers(1, 4))
    def fork(self, data, length, new, n):
        prompt = data.draw(st.sampled_from(self.history))[:length]
        for key in range(self.keys, self.keys + n):
            self.open[key] = Request(key, prompt, SamplingParams(), key, new, frozenset([STOP]))
            self.made[key] = []
            self.core.submit([self.open[key]])
        self.keys += n

    @rule(steps=st.integers(1, 30))
    def step(self, steps):
        for _ in range(steps):
            if self.core.can_step:
                self.core.step()
                self.pages_add_up()

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def abort(self, data):
        self.core.abort([data.draw(st.sampled_from(sorted(self.open)))])

    @rule(mode=st.sampled_from(["abort", "retract", "in_place"]), briefly=st.booleans())
    def pause(self, mode, briefly):
        self.core.pause(mode)
        if briefly:
            self.core.unpause()

    @rule()
    def open_gates(self):
        self.core.unpause()
        self.core.restore(["kv_cache"])

    @rule(release=st.booleans())
    def drop_the_cache(self, release):
        try:
            self.core.release(["kv_cache"]) if release else self.core.flush()
        except InvalidInput:
            assert not self.core.scheduler.is_idle
        else:
            assert self.core.status().pages.free == self.core.status().pages.total

    @precondition(lambda self: self.switching is None or self.switching.done())
    @rule(in_flight=st.sampled_from(["abort", "recompute", "keep", "wait"]))
    def switch(self, in_flight):
        if in_flight == "keep":
            self.kept |= {sequence.request.key for sequence in self.core.scheduler.running}
        self.switching = self.core.switch(Switch(None, in_flight))

    @invariant()
    def pages_add_up(self):
        scheduler, counts = self.core.scheduler, self.core.status().pages
        held = Counter(page for sequence in scheduler.sequences for page in sequence.pages)
        held.update(each.to_copy for each in scheduler.sequences if each.to_copy is not None)
        pool = scheduler.cache.pool
        assert held == Counter(dict(enumerate(pool.holders)))
        assert counts.free + counts.cached + len(held) == counts.total
        assert len(set(pool.free)) == len(pool.free) and not held.keys() & set(pool.free)

    @invariant()
    def replies_are_right_and_final(self):
        for output in self.core.take_outputs():
            request = self.open.pop(output.key)  # a second reply would fail here
            tokens = list(request.prompt)
            for token in output.tokens:
                assert token.id == next_token(tokens, uniform(request.seed, len(tokens)))
                assert token.logprob == 0 or output.key in self.kept
                tokens.append(token.id)
            assert sum(span.end - span.start for span in output.spans) == len(output.tokens)
            assert STOP not in tokens[len(request.prompt) : -1]
            assert output.finish.type != "length" or len(output.tokens) == request.max_new_tokens
            self.history.append(tokens)

    def teardown(self):
        if hasattr(self, "core"):
            self.open_gates()
            self.step(100_000)
            window_pages.KEY_BLOCK = memory_plan.KEY_BLOCK = self.block
            if side := self.core.scheduler.side:
                side.begin_plan()
                assert side.rows.available() == side.rows.pool.total
            self.replies_are_right_and_final()
            assert not self.open and self.core.status().pages.in_use == 0


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=500, stateful_step_count=40)


def test_a_blocked_queue_does_not_match_its_head_at_every_step():
    scheduler, matched = Scheduler(pages=10, budget=200, max_running=8), []
    match = scheduler.cache.match
    scheduler.cache.match = lambda own, salt: matched.append(own.prompt[0]) or match(own, salt)
    core = EngineCore(FakeRunner(200), scheduler)
    core.submit([Request(key, [key] * 80, SamplingParams(), key, 60) for key in (5, 6)])
    while core.can_step:
        core.step()
    assert [len(output.tokens) for output in core.take_outputs()] == [60, 60]
    assert matched == [5, 6, 6]


def test_a_blocked_sample_is_admitted_once_its_sibling_has_computed_their_prompt():
    core = EngineCore(FakeRunner(32), Scheduler(pages=10, budget=32, max_running=8))
    core.submit([Request(key, [5] * 97, SamplingParams(), key, 9) for key in range(2)])
    for _ in range(4):
        core.step()
    assert core.status().running == 2


def test_the_scheduler_and_the_server_load_without_torch():
    modules = "rollout.engine.scheduling.core, rollout.server.serve"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
