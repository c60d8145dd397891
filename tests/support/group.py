"""A trainer's end of a side group, made the way AReaL and slime make theirs: by torch's helper."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from tests.support.server import background


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def describe(tensors):
    return {
        "names": list(tensors),
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


class Trainer:
    def __init__(self, post, name="trainer", ranks=1, backend="gloo"):
        """`post(route, **body)` calls the server."""
        self.post, self.name, port, limit = post, name, free_port(), timedelta(seconds=60)
        joining = background.submit(
            post,
            "/init_weights_update_group",
            master_address="127.0.0.1",
            master_port=str(port),
            rank_offset=1,
            world_size=ranks + 1,
            group_name=name,
            backend=backend,
        )
        store = dist.PrefixStore(name, dist.TCPStore("127.0.0.1", port, ranks + 1, True, limit))
        self.group, _ = _new_process_group_helper(
            ranks + 1, 0, [], dist.Backend(backend), store, group_name=name, timeout=limit
        )
        # Tests stand for many trainers in one process, so the name must be free again.
        del _world.pg_names[self.group]
        torch._C._distributed_c10d._unregister_process_group(name)
        assert joining.result().status_code == 200, joining.result().text

    def announce(self, tensors, route="/update_weights", **options):
        body = describe(tensors) | {"group_name": self.name} | options
        return background.submit(self.post, route, **body)

    def broadcast(self, tensor):
        self.group.broadcast(tensor, 0).wait()

    def send(self, tensors, route="/update_weights", **options):
        answer, parts = self.announce(tensors, route, **options), list(tensors.values())
        if options.get("load_format") == "flattened_bucket":
            parts = [torch.cat([part.flatten().view(torch.uint8) for part in parts])]
        for part in parts:
            self.broadcast(part)
        return answer.result()
