"""The records that cross between processes: requests, their outputs, and an engine's state."""

from array import array
from typing import Any, Literal

from msgspec import Struct

from rollout.protocol.replay import Support
from rollout.protocol.sampling import SamplingParams

InFlight = Literal["abort", "recompute", "keep", "wait"]
TransportName = Literal["distributed", "tensor", "disk", "shared"]
PauseMode = Literal["abort", "retract", "in_place"]
MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]

FROZEN = "in_flight is wait, but a pause has frozen requests"
DRAINING = "the server is shutting down"


def addresses(folder: str) -> tuple[str, str]:
    """The sockets for calls and for reports. The folder's permissions keep other users out."""
    return f"ipc://{folder}/calls", f"ipc://{folder}/reports"


class Placement(Struct, frozen=True):
    """Which rank of which replica a process is, and which GPU and cores it gets."""

    folder: str = ""  # its replica's, for sockets
    replica: int = 0
    rank: int = 0
    ranks: int = 1
    gpu: int = 0
    node_gpus: tuple[int, ...] = (0,)  # one for each rank on this node, replica after replica
    may_share_gpu: bool = False
    threads: int | None = None
    rendezvous: str | None = None  # host and port, if the ranks are on several nodes
    files: list[str] | None = None  # the checkpoint, where this node keeps it

    @property
    def rank_in_server(self) -> int:
        return self.replica * self.ranks + self.rank


class Logprobs(Struct, frozen=True):
    """What to report besides each sampled token's own log-probability."""

    prompt_start: int | None = None  # score the prompt's tokens after this position
    top: int = 0
    ids: tuple[int, ...] = ()
    kept: bool = False  # report the ids that passed the filters, and normalise over them
    unmasked: bool = False  # also its value before penalties, bias, processors and the grammar
    prompt_temperature: float = 1.0
    replay: bool = False  # report what a trainer needs to compute the values again

    @property
    def supports(self) -> bool:
        """Whether to report each token's `Support`, and to normalise over it."""
        return self.replay and not self.unmasked


class Grammar(Struct, frozen=True):
    kind: Literal["json_schema", "regex", "ebnf"]
    text: str
    follows_reasoning: bool = False  # it applies after the reasoning that the prompt has opened


class Processor(Struct, frozen=True):
    name: str
    params: dict[str, Any]


class AdapterRef(Struct, frozen=True):
    key: int
    version: str | None = None  # its tokens' label, in place of the base's


class Image(Struct, frozen=True):
    data: bytes  # its file
    positions: list[int]  # of its tokens in the prompt
    columns: int  # of its grid of tokens, if the model's positions follow that; else 0

    @property
    def positions_saved(self) -> int:
        """The text after a grid goes on from its longer side."""
        count = len(self.positions)
        return count - max(self.columns, count // self.columns) if self.columns else 0


class ExpandedPrompt(Struct):
    """A prompt in which each image's placeholder has become all of that image's tokens."""

    prompt: list[int]
    images: list[Image]


class Request(Struct, frozen=True):
    """One sample to generate, checked and with nothing left to default."""

    key: int
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_new_tokens: int
    stop_ids: frozenset[int] = frozenset()
    resumed_tokens: int = 0
    logprobs: Logprobs = Logprobs()
    stream_interval: int = 0  # report every so many tokens; 0: only at the end
    grammar: Grammar | None = None
    processor: Processor | None = None
    adapter: AdapterRef | None = None
    images: list[Image] = []
    embeddings: bytes | None = None  # float32 rows, in place of the prompt's tokens
    hidden_states: Literal["all", "pooled"] | None = None
    pad_token_id: int | None = None  # pooling takes the last token that is not this one
    routes_from: int | None = None  # report the routed experts from this position on
    cache_salt: tuple[str, ...] = ()  # it shares cached pages only with requests that have the same
    replica: int | None = None  # the caller's choice
    is_logged: bool = True
    skips_queue: bool = False
    max_decode_seconds: float | None = None
    bias: bytes = b""  # `params.logit_bias`: int32 ids, and then their float32 values

    @property
    def earlier(self) -> list[int]:
        """What this sample made before it was resumed."""
        return self.prompt[len(self.prompt) - self.resumed_tokens :]


class Token(Struct, array_like=True, gc=False):
    """Its lists stay packed until a reply is written: as objects they take 15 times the memory."""

    id: int
    logprob: float
    top: bytes | None = None  # float32 log-probabilities, the best first, and then their int32 ids
    chosen: bytes | None = None  # float32 log-probabilities of `Logprobs.ids`
    kept: bytes | None = None  # int32 ids
    unmasked: float | None = None
    support: Support | None = None  # unless it is the whole vocabulary

    def top_logprobs(self) -> list[tuple[float, int]]:
        packed = self.top or b""
        middle = len(packed) // 2
        return list(zip(array("f", packed[:middle]), array("i", packed[middle:]), strict=True))

    def chosen_logprobs(self) -> list[float]:
        return array("f", self.chosen or b"").tolist()


class Span(Struct):
    """The output tokens [start, end) were sampled by this version of the weights."""

    version: str
    start: int
    end: int


class Finish(Struct, frozen=True):
    type: Literal["stop", "length", "abort", "error"]
    matched: int | str | None = None
    tail: str = ""  # the text from a matched stop's start to the output's end
    message: str = ""
    status: int = 500  # of an error


class Output(Struct):
    """A request's progress: the tokens since its last output, and the rest in full."""

    key: int
    tokens: list[Token]
    spans: list[Span]
    version: str
    cached_tokens: int
    preemptions: int
    finish: Finish | None
    prompt_scores: list[Token] = []  # sent once, whole
    hidden_states: bytes = b""  # float32; this and the next come with the finish
    routes: bytes = b""  # int32
    verifications: int = 0  # steps that checked a draft
    decode_seconds: float | None = None  # if the request has a limit on them
    old_kv_tokens: list[int] = []  # their indices, if the request asks for a replay


class PageCounts(Struct):
    total: int
    free: int
    cached: int
    in_use: int


class Totals(Struct):
    """Counts since start-up."""

    computed_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    switches: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted


class Status(Struct):
    weight_version: str
    paused_since: float | None
    released: list[MemoryTag]
    running: int
    queued: int
    held: int  # arrived during a pause or a switch
    pages: PageCounts
    totals: Totals
