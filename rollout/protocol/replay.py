"""What a trainer needs to compute a sample's log-probabilities again, bit for bit."""

import functools
import zlib

from msgspec import Struct

from rollout.protocol.sampling import SamplingParams

MOST_KEPT_IDS = 256  # that are listed for one token, which bounds a sample at 1 KB a token


class Numerics(Struct, frozen=True, cache_hash=True):
    """A fingerprint of all that decides a server's bits, besides the model and the request."""

    kernels: str
    hardware: str
    software: str  # a digest of our kernels and models, and the versions of their compilers
    dtype: str
    kv_cache_dtype: str
    operand_dtype: str = "float32"  # of the activations that a GEMM multiplies
    tp_size: int = 1
    has_tower: bool = False  # then `software` also has the libraries that run it
    tower_threads: int = 0  # of a vision tower on a CPU, where torch's sums depend on them
    inexact_because: str | None = None  # why its bits depend on the batch, if they do
    placeholder_ids: tuple[int, ...] = ()  # never sampled; a trainer's text model lacks them


class Support(Struct, frozen=True, array_like=True, gc=False):
    """The tokens that one token was drawn from."""

    mask: bytes | None = None  # what a grammar or `min_new_tokens` allowed; see `packed_mask`
    kept: int = 0  # how many tokens top-k, top-p and min-p left, or 0 without those filters
    kept_ids: bytes = b""  # int32 and ascending, or empty if there are over MOST_KEPT_IDS


class Draw(Struct, frozen=True):
    """How one reply was sampled. Penalties count the tokens from its start."""

    start: int  # its tokens are `output_ids[start:end]` of a sample
    end: int
    params: SamplingParams
    supports: list[Support]  # one for each token, or none if all are the whole vocabulary


@functools.lru_cache(maxsize=1024)
def packed_mask(bits: bytes) -> bytes:
    """Compress a mask, which has a bit for each token, the lowest first. Most masks recur."""
    return zlib.compress(bits, 1)
