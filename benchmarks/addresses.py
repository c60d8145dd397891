"""What an episode's address adds to a call, and how much of the prompts the cache serves.

python benchmarks/addresses.py [--episodes 1000] [--turns 40]

The peer is the same episode through `Conversation`. Each reply has 4 tokens, and each new message
about 20. The agents are plain HTTP clients in the trainer's process, so their time counts too.
"""

import argparse
import asyncio
import json
import statistics
import time
from urllib.parse import urlsplit

from serving import MODEL, serving

from trainer_bridge import RolloutClient, RolloutStream

MORE = {"role": "user", "content": "That is not quite it. Look again, and tell me more."}


async def post(url, body):
    place, data = urlsplit(url), json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(place.hostname, place.port)
    head = f"POST {place.path} HTTP/1.0\r\ncontent-length: {len(data)}\r\n\r\n"
    writer.write(head.encode() + data)
    reply = await reader.read()
    writer.close()
    return json.loads(reply.partition(b"\r\n\r\n")[2])


def run(client, is_by_address, episodes, turns, salt):
    """The seconds of each turn's calls, and of all; and the share of cached prompt tokens."""
    seconds, cached, prompts = [[] for _ in range(turns)], [], []

    async def episode(conversation, row):
        messages = list(row["messages"])
        for own in seconds:
            began = time.perf_counter()
            if is_by_address:
                url = f"{conversation.url}/v1/chat/completions"
                reply = await post(url, {"messages": messages})
                messages += [reply["choices"][0]["message"], MORE]
                cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
                prompts.append(reply["usage"]["prompt_tokens"])
            else:
                await conversation.append([MORE] if own is not seconds[0] else [])
                await conversation.generate()
            own.append(time.perf_counter() - began)
        return 0

    rows = [{"messages": [{"role": "user", "content": f"{salt} {k}"}]} for k in range(episodes)]
    options = {"max_new_tokens": 4, "ignore_eos": True, "max_episodes": episodes}
    with RolloutStream(client, rows, episode=episode, **options) as stream:
        began = time.perf_counter()
        assert len(stream.evaluate(rows)) == episodes
        return seconds, time.perf_counter() - began, sum(cached) / max(sum(prompts), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=40)
    args = parser.parse_args()
    with serving(args.model_path) as (url, _), RolloutClient(url) as client:
        client.update_weights(args.model_path, weight_version="0")
        run(client, True, 1, 2, "warm-up")
        for name, is_by_address in (("Conversation", False), ("address", True)):
            seconds, _, share = run(client, is_by_address, 1, args.turns, name)
            halves = seconds[: args.turns // 2], seconds[args.turns // 2 :]
            early, late = (statistics.median(x[0] for x in half) * 1e3 for half in halves)
            print(f"{name}: {early:.1f} ms a call, later {late:.1f}; cached {share:.0%}")
            _, total, share = run(client, is_by_address, args.episodes, 2, name[:3])
            print(f"{name}: {args.episodes} episodes of 2 turns in {total:.1f} s", flush=True)


if __name__ == "__main__":
    main()
