import pytest

from rollout.kernels.cpu import CpuKernels
from tests.support.local import Local


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Builds engines with graphs, overlap and movable memory, on the exact CPU kernels."""

    def build(*args, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(CpuKernels, "is_asynchronous", True)
            patch.setattr(
                CpuKernels, "fuse", lambda *_: None
            )  # it would hold the weights' addresses
            return Local(*args, cuda_graph_max_bs=10, **settings)

    return build
