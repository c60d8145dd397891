"""Run by test_nccl.py, as a trainer whose first NCCL group is its own: `CHECKPOINT URL PID`."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from rollout.client.connection import ServerLost
from trainer_bridge import RolloutClient, WeightSync

path, url, engine_pid = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(path).cuda()
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
large = torch.zeros(2**26, device="cuda")  # so that it cannot vanish into a socket's buffer
dist.all_reduce(large)
with RolloutClient(url) as client:
    sync = WeightSync(client, model)
    threading.Timer(0.5, os.kill, (int(engine_pid), signal.SIGKILL)).start()
    with pytest.raises(ServerLost, match="the broadcast failed"):
        sync._sender.transport.group.broadcast(large, Future())
    time.sleep(1)  # a watchdog would look in this time
    sync.close()
time.sleep(6)  # and its alarm would end this process in this
dist.all_reduce(large)
torch.cuda.synchronize()
dist.destroy_process_group()
