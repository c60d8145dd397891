"""Taking turns with a trainer at a GPU's memory. On a CPU, freed ranges read as zeros."""

import ctypes
import importlib.util
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from rollout.engine.process import rendezvous
from rollout.errors import Conflict, InvalidInput
from rollout.protocol.messages import Placement
from rollout.runtime import cuda
from rollout.runtime.gpu_memory import cuda_driver
from rollout.runtime.gpu_memory.stable_ranges import GpuRange
from tests.support.device import cpu_only
from tests.support.families import tiny
from tests.support.local import Local, stage, update
from tests.support.models import random_ids, save_model, weights_of

BOTH, PROMPT = ["weights", "kv_cache"], random_ids(40)
pytestmark = cpu_only


def sample(local):
    return local.generate(PROMPT, sampling_seed=1)


def with_free_bytes(monkeypatch, size):
    monkeypatch.setattr(cuda, "free_bytes", lambda device: size)


@pytest.mark.parametrize("free", [0, 2**40], ids=["through the host", "on the device"])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "gpt_oss"])
def test_pushes_while_released_keep_the_graphs_and_the_last_whole_version(
    like_a_gpu, tmp_path, monkeypatch, family, free
):
    paths = [save_model(tiny(family, seed), tmp_path / str(seed)) for seed in (1, 2)]
    local, other = like_a_gpu(paths[0]), Local(paths[1])
    runner, live = local.core.runner, other.staging.live
    new = {name: live.read(name, slice(None)) for name in live.blocks}
    old_samples, new_samples = sample(local), sample(other)

    def turn(work):
        local.core.release(BOTH)
        with monkeypatch.context() as patch:
            with_free_bytes(patch, free)
            work()
        local.core.restore(BOTH)
        return sample(local)

    def failing_push():
        with pytest.raises(InvalidInput, match="not finite"):
            stage(local, new | {"model.norm.weight": new["model.norm.weight"] * torch.nan})
        assert local.staging.is_on_spare_memory == bool(free)
        local.staging.open(None)

    assert turn(lambda: None) == old_samples != new_samples
    graphs, addresses = runner._graphs, [x.data_ptr() for x in runner.model.weights.tensors]
    assert turn(failing_push) == old_samples
    assert turn(lambda: update(local, new)) == turn(failing_push) == new_samples
    some = {"model.norm.weight": new["model.norm.weight"] * 2}
    update(other, some)
    assert turn(lambda: update(local, some)) == turn(lambda: None) == sample(other) != new_samples
    update(local, new)  # while it serves
    assert turn(lambda: None) == new_samples
    assert runner._graphs is graphs
    assert addresses == [x.data_ptr() for x in runner.model.weights.tensors]
    local.core.release(["cuda_graph"])
    assert runner._graphs is None
    local.core.restore(["cuda_graph"])
    assert runner._graphs and sample(local) == new_samples


def test_a_release_copies_nothing_and_a_push_on_the_device_uploads_nothing(
    a, b, like_a_gpu, monkeypatch
):
    local = like_a_gpu(a.path)
    local.core.release(BOTH)
    local.core.restore(BOTH)
    on_host = local.core.runner.memory._weights._on_host.fill_(255)  # NaNs, if anything reads them
    local.core.release(BOTH)
    assert on_host.min() == 255
    with_free_bytes(monkeypatch, 2**40)
    update(local, weights_of(b.model))
    local.core.restore(BOTH)
    assert sample(local) == sample(Local(b.path))


def test_the_pool_comes_back_smaller_if_it_must(a, like_a_gpu, monkeypatch, caplog):
    local = like_a_gpu(a.path, context_length=128)
    keys = [local.submit(random_ids(60, k), sampling_seed=k, max_new_tokens=60) for k in range(8)]
    local.run()
    expected, page = [local.tokens[key] for key in keys], local.core.runner.rules.footprint.page
    for pages, totals in [(20, range(19, 21)), (1000, [256])]:
        keys = [
            local.submit(random_ids(60, k), sampling_seed=k, max_new_tokens=60) for k in range(8)
        ]
        local.run(steps=9)
        local.core.pause("retract")
        local.core.release(BOTH)
        with_free_bytes(monkeypatch, 7 * page)  # less than one context
        with pytest.raises(Conflict, match="free memory"):
            local.core.restore(BOTH)
        assert local.core.status().released == sorted(BOTH)
        with_free_bytes(monkeypatch, pages * page)
        local.core.restore(BOTH)
        local.core.unpause()
        local.run()
        assert local.core.status().pages.total in totals
        assert [local.tokens[key] for key in keys] == expected
    assert caplog.text.count("KV pool of only") == 1


class Recorded:
    """A backend that notes each collective, with the shape of its first tensor."""

    def __init__(self, backend):
        self._backend, self.seen = backend, []

    def __getattr__(self, name):
        def call(first, *others):
            self.seen.append((name, (first[0] if isinstance(first, list) else first).shape))
            return getattr(self._backend, name)(first, *others)

        return call


def test_ranks_with_unequal_room_make_the_same_collectives(a, tmp_path, monkeypatch):
    """Only rank 1 is short of memory. Each rank is an engine on a thread, over gloo."""
    own, build = threading.local(), rendezvous.build_backend
    monkeypatch.setattr(rendezvous, "build_backend", lambda *x, **y: Recorded(build(*x, **y)))
    monkeypatch.setattr(cuda, "free_bytes", lambda device: own.free)

    def run(rank):
        placement = Placement(str(tmp_path), rank=rank, ranks=2, threads=1)
        local, totals = Local(a.path, placement=placement, tp_size=2, context_length=128), []
        page = local.core.runner.rules.footprint.page
        expected = sample(local)
        for pages in (7, 20, 1000):
            local.core.release(BOTH)
            own.free = page * (pages if rank else 1000)
            try:
                local.core.restore(BOTH)
            except Conflict:
                totals.append(None)
            else:
                totals.append(local.core.status().pages.total)
                assert sample(local) == expected
        return totals, local.core.runner.model.parallel.backend.seen

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(run, range(2))
    assert first == second and first[0] == [None, 20, 256] and len(first[1]) > 100


def test_states_and_pages_follow_the_samples_lengths(tmp_path, monkeypatch):
    path = save_model(tiny("qwen3_5_text"), tmp_path)
    plenty = Local(path)
    monkeypatch.setattr("rollout.engine.process.startup.free_memory", lambda: 8_000_000)
    monkeypatch.setattr("rollout.engine.process.startup._require_host_memory", lambda *_: None)
    local = Local(path, max_total_tokens=None)
    rules, memory = local.core.runner.rules, local.core.runner.memory
    room, seen = rules.footprint.of_pools(memory.pools), [memory.pools]
    for length, count in ((10, 150), (900, 70)):
        results = []
        for each in (local, plenty):
            keys = [each.submit(random_ids(length, k), sampling_seed=k) for k in range(count)]
            each.run()
            results.append([each.tokens[key] for key in keys])
        assert results[0] == results[1] and rules.footprint.of_pools(memory.pools) <= room
        seen.append(memory.pools)
    first, short, long = seen
    assert short.side_rows > 3 * first.side_rows and long.pages > 2 * short.pages


DRIVER = """
#include <cuda.h>
#include <sys/mman.h>
size_t room = 6 << 20, held;
CUresult cuGetErrorString(CUresult code, const char **text) { *text = "refused"; return 0; }
CUresult cuCtxSynchronize(void) { return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { return 0; }
static int fits(const CUmemAllocationProp *p) {
    return p->type == CU_MEM_ALLOCATION_TYPE_PINNED && !p->requestedHandleTypes
        && p->location.type == CU_MEM_LOCATION_TYPE_DEVICE && p->location.id == 3
        && !p->win32HandleMetaData && !p->allocFlags.usage && sizeof *p == 32;
}
CUresult cuMemGetAllocationGranularity(
    size_t *unit, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags option) {
    *unit = 2 << 20; return !fits(p);
}
CUresult cuMemAddressReserve(
    CUdeviceptr *at, size_t size, size_t alignment, CUdeviceptr wish, unsigned long long flags) {
    *at = (CUdeviceptr)mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return size % (2 << 20) || alignment || wish || flags;
}
CUresult cuMemAddressFree(CUdeviceptr at, size_t size) { return munmap((void *)at, size); }
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
    const CUmemAllocationProp *p, unsigned long long flags) {
    *handle = size; return held + size > room ? CUDA_ERROR_OUT_OF_MEMORY : !fits(p) || flags;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return 0; }
CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset,
    CUmemGenericAllocationHandle handle, unsigned long long flags) {
    held += size; return handle != size || offset || flags;
}
CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *d, size_t count) {
    return count != 1 || d->location.type != CU_MEM_LOCATION_TYPE_DEVICE || d->location.id != 3
        || d->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        || mprotect((void *)at, size, PROT_READ | PROT_WRITE);
}
CUresult cuMemUnmap(CUdeviceptr at, size_t size) {
    held -= size; return mprotect((void *)at, size, PROT_NONE);
}
"""


def test_the_calls_of_the_driver_agree_with_its_header(tmp_path, monkeypatch):
    """A stand-in for the driver, compiled against the cuda.h that Triton ships."""
    include = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-I", include, "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    driver = ctypes.CDLL(tmp_path / "driver.so")
    monkeypatch.setattr(cuda_driver, "_driver", lambda: driver)
    monkeypatch.setattr(cuda_driver, "_context", lambda index: ctypes.c_void_p())
    monkeypatch.setattr(cuda_driver, "as_tensor", lambda address, *_, **__: address.value)
    first, second = (GpuRange(3_000_000, torch.device("cuda", 3)) for _ in range(2))
    ctypes.memset(address := first.take(), 1, 3_000_000)
    with pytest.raises(torch.OutOfMemoryError):
        second.take()
    first.free()
    assert second.take() != address
    del second
    assert first.take() == address and ctypes.c_size_t.in_dll(driver, "held").value == 4 << 20
    del first
