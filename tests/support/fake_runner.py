"""A runner without a model, whose tokens show any mistake in the scheduler's plans."""

from rollout.engine.scheduling.plan import ChunkResult
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import Token
from rollout.protocol.sampling import uniform

STOP = 2


def next_token(tokens, number):
    value = hash((tuple(tokens), number))
    return STOP if value % 37 == 0 else value % 2


class FakeRunner:
    """A KV entry holds its token and the weights that wrote it. A draw reads all of its context."""

    def __init__(self, budget):
        self.kv, self.page_table, self.weights, self.budget = {}, {}, 0, budget

    def entry(self, chunk, position):
        return self.page_table[chunk.slot, position // PAGE_SIZE], position % PAGE_SIZE

    def launch(self, plan):
        assert 0 < sum(len(chunk.tokens) for chunk in plan) <= self.budget
        assert len({chunk.slot for chunk in plan}) == len(plan)
        copies = {
            (chunk.pages[chunk.start // PAGE_SIZE], place): self.kv.get((chunk.copy_of, place))
            for chunk in plan
            for place in range(PAGE_SIZE if chunk.copy_of is not None else 0)
        }
        self.kv |= copies
        for chunk in plan:
            for index, page in enumerate(chunk.pages, chunk.first_page):
                self.page_table[chunk.slot, index] = page
            if chunk.pending_row is not None:
                chunk.tokens[0] = self.sampled[chunk.pending_row]
            for position, token in enumerate(chunk.tokens, chunk.start):
                if position >= chunk.shared:
                    self.kv[self.entry(chunk, position)] = token, self.weights
        results = [self.result(chunk) for chunk in plan]
        self.sampled = [token.id for result in results for token in result.sampled]
        return results

    def result(self, chunk):
        end = chunk.start + len(chunk.tokens)
        positions = range(end - chunk.drafts, end + 1) if chunk.sampling else ()
        return ChunkResult([self.sample(chunk, position) for position in positions])

    def sample(self, chunk, end):
        tokens, weights = zip(*(self.kv[self.entry(chunk, p)] for p in range(end)), strict=True)
        number = uniform(chunk.sampling.seed, end)
        # In place of a log-probability: by how many versions the oldest KV lags.
        return Token(next_token(tokens, number), self.weights - min(weights))

    def collect(self, launched):
        return launched

    def switch_weights(self, adapters):
        self.weights += 1

    def set_released(self, tags):
        if "kv_cache" in tags:
            self.kv.clear()
