"""The samples of a generation batch, and the way back to them from TRL's tensors.

TRL pads, shuffles, cuts and splits a `sampling_mask` along with the tokens, and hands it to its
forward pass. It is meant for each token's kept ids. For `Policy`, it holds the token's ticket: the
number of its reply, and its index there. TRL gives a tool's token one entry, and pads with -1.
"""

import itertools
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from rollout.data.sample import Sample
from rollout.protocol.replay import Draw, Numerics
from trainer_bridge.origin import Origin
from trainer_bridge.stream.batch import Batch, build_batch
from trainer_bridge.stream.group import Group


@dataclass
class GeneratedReplies:
    origin: Origin
    version: int
    samples: list[Sample] = field(default_factory=list)  # this rank's, of all turns

    def add(self, sample: Sample) -> list[list[int]]:
        """Returns its tokens' tickets."""
        self.samples.append(sample)
        return [[len(self.samples) - 1, index] for index in range(len(sample.output_ids))]

    def _row(self, prompt: list[int], output: list[int], tickets: list[list[int]] | None) -> Sample:
        """Without tickets, all tokens are scored under the model's own distribution."""
        logprobs, draws = [0.0] * len(output), list[Draw]()
        numerics: list[Numerics | None] = [None] * len(output)
        versions: list[str | None] = [None if tickets else str(self.version)] * len(output)
        numbers = (number if index >= 0 else None for number, index in tickets or ())
        end = 0
        for number, own in itertools.groupby(numbers):
            start, end = end, end + len(list(own))
            if number is not None:
                reply, count = self.samples[number], end - start
                logprobs[start:end], versions[start:end] = (
                    reply.logprobs[:count],
                    reply.versions[:count],
                )
                numerics[start:end] = reply.numerics[:count]
                draws.append(replace(reply.draws[0], start=start, end=end))
        return Sample(
            prompt_ids=prompt,
            output_ids=output,
            logprobs=logprobs,
            versions=versions,
            text=None,
            finish_reason="stop",
            sampling_seed=0,
            weight_version=str(self.version),
            draws=draws,
            numerics=numerics,
        )

    def batch_of(
        self, ids: Tensor, is_token: Tensor, outputs: int, tickets: Tensor | None
    ) -> Batch:
        """TRL's rows, whose last `outputs` columns are completions. `tickets` covers those."""
        ids, is_token, samples = ids.cpu(), is_token.bool().cpu(), []
        for row, (own, inside) in enumerate(zip(ids, is_token, strict=True)):
            prompt, output = own[:-outputs][inside[:-outputs]], own[-outputs:][inside[-outputs:]]
            found = None if tickets is None else tickets[row, : len(output)].tolist()
            samples.append(self._row(prompt.tolist(), output.tolist(), found))
        groups = [Group(0, 0, {}, samples, [0.0] * len(samples))]
        return build_batch(groups, groups, self.version, {}, origin=self.origin)
