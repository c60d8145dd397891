"""The time and bytes of `WeightSync`'s pushes: in shared memory, and as deltas over a slow link.

python benchmarks/pushes.py [--changed 0.01]

The slow link is a relay on loopback, which holds what it forwards to 1 Gbit/s and counts it.
"""

import argparse
import asyncio
import statistics
import time
from urllib.parse import urlsplit

import torch
from serving import MODEL, serving
from transformers import AutoModelForCausalLM

from rollout.runtime.loop_thread import LoopThread
from trainer_bridge import RolloutClient, WeightSync

BYTES_PER_SECOND = 1e9 / 8
RUNS = 3


class SlowLink:
    def __init__(self, url):
        self.sent, self._port = 0, urlsplit(url).port
        server = LoopThread("link").run(asyncio.start_server(self._relay, "127.0.0.1", limit=2**22))
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _forward(self, reader, writer):
        due = 0.0
        while piece := await reader.read(2**22):
            self.sent += len(piece)
            due = max(due, time.monotonic() - 0.01) + len(piece) / BYTES_PER_SECOND
            await asyncio.sleep(due - time.monotonic())
            writer.write(piece)
            await writer.drain()
        writer.close()

    async def _relay(self, reader, writer):
        back, onward = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._forward(reader, onward), self._forward(back, writer))


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--changed", type=float, default=0.01, help="the share of the elements")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model_path, dtype=torch.bfloat16)
    size = sum(each.nbytes for each in model.parameters())
    one, other = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)
    copies = 2 * statistics.median(timed(lambda: other.copy_(one)) for _ in range(9))
    print(f"{size / 1e6:.0f} MB; two copies take {copies:.3f} s")
    with serving(args.model_path) as (url, _):
        link = SlowLink(url)
        for name, address, options in (
            ("shared", url, {"transport": "shared"}),
            ("whole at 1 Gbit/s", link.url, {"transport": "tensor"}),
            ("delta at 1 Gbit/s", link.url, {"transport": "tensor", "delta": True}),
        ):
            with RolloutClient(address) as client:
                sync, seconds = WeightSync(client, model, **options), []
                link.sent = 0
                for _ in range(RUNS):
                    for each in model.parameters():
                        each.data.view(torch.int16).add_(torch.rand(each.shape) < args.changed)
                    seconds.append(timed(sync.push))
                share = link.sent / RUNS / size
                print(f"{name}: {statistics.median(seconds):.2f} s, {share:.2%} on the wire")


if __name__ == "__main__":
    main()
