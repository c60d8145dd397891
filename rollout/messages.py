"""Everything that crosses between the front end and the engine's process."""

from typing import Any, Literal

from msgspec import Struct

from rollout.config import Settings
from rollout.model_spec import ModelSpec
from rollout.sampling import SamplingParams

InFlight = Literal["abort", "recompute", "keep", "wait"]
PauseMode = Literal["abort", "retract", "in_place"]
MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]

FROZEN = "in_flight is wait, but a pause has frozen requests"


def addresses(folder: str) -> tuple[str, str]:
    """Where calls and reports travel. Only its owner can enter the folder."""
    return f"ipc://{folder}/calls", f"ipc://{folder}/reports"


class Place(Struct, frozen=True):
    """A process's place in its server."""

    folder: str = ""  # its replica's, for sockets
    replica: int = 0
    rank: int = 0
    ranks: int = 1
    gpu: int = 0
    threads: int | None = None
    meeting: str | None = None  # host and port, if the ranks are on several nodes
    files: list[str] | None = None  # the checkpoint, where this node keeps it

    @property
    def in_server(self) -> int:
        return self.replica * self.ranks + self.rank


class Logprobs(Struct, frozen=True):
    """What to report besides each sampled token's own log-probability."""

    prompt_start: int | None = None  # score the prompt's tokens after this position
    top: int = 0
    ids: tuple[int, ...] = ()
    kept: bool = False  # the ids that passed the filters; the token's value is then among them
    unmasked: bool = False  # its value before penalties, bias, processors and the grammar


class Grammar(Struct, frozen=True):
    kind: Literal["json_schema", "regex", "ebnf"]
    text: str


class Processor(Struct, frozen=True):
    name: str
    params: dict[str, Any]


class AdapterRef(Struct, frozen=True):
    key: int
    version: str | None = None  # its tokens' label, in place of the base's


class Picture(Struct, frozen=True):
    data: bytes
    places: list[int]  # of its tokens in the prompt
    columns: int  # of its grid of tokens, where positions follow that; else 0


class Expanded(Struct):
    prompt: list[int]
    pictures: list[Picture]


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
    pictures: list[Picture] = []
    embeds: bytes | None = None  # float32 rows, in place of the prompt's tokens
    hidden: Literal["all", "pooled"] | None = None
    wants_routes: bool = False

    @property
    def earlier(self) -> list[int]:
        """What this sample made before it was resumed."""
        return self.prompt[len(self.prompt) - self.resumed_tokens :]


class Token(Struct, array_like=True, gc=False):
    id: int
    logprob: float
    top: list[tuple[float, int]] | None = None
    chosen: list[float] | None = None  # for `Logprobs.ids`
    kept: bytes | None = None  # int32 ids
    unmasked: float | None = None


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
    prompt_scores: list[Token]  # sent once, whole
    spans: list[Span]
    version: str
    cached_tokens: int
    preemptions: int
    finish: Finish | None
    hidden: bytes = b""  # float32; this and the next come with the finish
    routes: bytes = b""  # int32
    verifications: int = 0  # steps that checked a draft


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
    held: int
    pages: PageCounts
    totals: Totals


class Command(Struct, tag=True):
    """Something for the engine to do. The comment on each says what it answers, if anything."""


class Start(Command):  # Started
    settings: Settings
    spec: ModelSpec
    files: list[str]
    tokenizer_json: str | None


class Started(Struct):
    device: str
    kernels: str
    is_asynchronous: bool
    token_budget: int
    pages: int


class Submit(Command):
    requests: list[Request]


class Abort(Command):
    keys: list[int]


class Interrupt(Command):  # the number of requests ended
    pass


class Pause(Command):  # the number of requests ended
    mode: PauseMode


class Continue(Command):
    pass


class Flush(Command):
    pass


class Release(Command):
    tags: list[MemoryTag]


class Restore(Command):
    tags: list[MemoryTag]


class Relabel(Command):
    version: str
    interrupt: bool


class Limit(Command):
    budget: int
    max_running: int


class StartProfile(Command):
    stem: str  # of the trace's path
    steps: int  # 0: until it is stopped
    with_stack: bool
    record_shapes: bool


class StopProfile(Command):
    pass


class Compile(Command):
    """Runs off the step loop."""

    grammar: Grammar
    earlier: list[int]


class Expand(Command):  # Expanded
    """Runs off the step loop."""

    prompt: list[int]
    images: list[bytes]


class DropAdapter(Command):
    key: int


class Switch(Command):  # Switched
    version: str | None
    in_flight: InFlight
    frozen: Literal["recompute", "keep"] | None = None  # for `wait`, if nothing can finish
    interrupted_as: Literal["abort", "length"] = "abort"

    @property
    def may_refuse(self) -> bool:
        return self.in_flight == "wait" and self.frozen is None


class Switched(Struct):
    weight_version: str
    num_interrupted_requests: int
    stall_seconds: float


class Files(Struct, tag=True):
    paths: list[str]
    is_private: bool = False  # written by the front end, so only its node has them


class Uploaded(Struct, tag=True):
    names: list[str]  # of files that came as `Piece`s


class Broadcast(Struct, tag=True):
    group: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    flattened: bool


class WeightCommand(Command):
    """A command that runs off the step loop, while generation goes on."""


class Open(WeightCommand):
    """Empty the staging copy and take buckets of this transaction only, or of none."""

    transaction: int | None


class Stage(WeightCommand):
    transaction: int | None  # None: receive, so that the sender does not hang, and drop
    source: Files | Uploaded | Broadcast


class Share(Struct):
    """A rank's part of the weights' digest, or all ranks' together."""

    digest: int
    unsent: list[str]  # the names that the update leaves as they are

    @property
    def checksum(self) -> str:
        return f"{self.digest:016x}"


class Check(WeightCommand):  # Share, of the weights as they would be
    partial: bool
    with_digest: bool


class Checksum(WeightCommand):  # Share, of the live weights
    pass


class ReadWeight(WeightCommand):  # each rank's first column, and its block of the first rows
    name: str
    rows: int


class LoadAdapter(WeightCommand):
    key: int
    files: Files
    alpha: float
    is_rank_stabilised: bool
    alpha_pattern: dict[str, float]
    checksum: str | None


class JoinGroup(WeightCommand):
    name: str
    address: str
    port: int
    rank_offset: int
    world_size: int
    backend: Literal["nccl", "gloo"]


class LeaveGroup(WeightCommand):
    name: str


class Launch(Command):
    """This and the next three go from rank 0 to the other ranks."""

    plan: bytes  # a list of `Chunk`, which only the engine knows


class Piece(Command):
    name: str
    content: bytes  # to append to that file


class Apply(Command):
    pass


class SetReleased(Command):
    tags: set[MemoryTag]


class Call(Struct):
    id: int | None  # None: no answer is wanted
    command: (
        Start
        | Submit
        | Abort
        | Interrupt
        | Pause
        | Continue
        | Flush
        | Release
        | Restore
        | Relabel
        | Limit
        | StartProfile
        | StopProfile
        | Compile
        | Expand
        | LoadAdapter
        | DropAdapter
        | Switch
        | Open
        | Stage
        | Check
        | Checksum
        | ReadWeight
        | JoinGroup
        | LeaveGroup
        | Launch
        | Piece
        | Apply
        | SetReleased
    )


class Answer(Struct):
    id: int
    value: Any = None
    error: tuple[int, str] | None = None  # HTTP status and message


class Report(Struct):
    """All that the engine says. One with a status also shows that the step loop is alive."""

    outputs: list[Output]
    answers: list[Answer]
    status: Status | None
