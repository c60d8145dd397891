"""What a caller asks of the front end and what comes back, in no API's spelling."""

from typing import Any, Literal

from msgspec import Struct

from rollout.errors import InvalidInput
from rollout.protocol.messages import Logprobs, Output, Processor, Request, Token
from rollout.protocol.sampling import SamplingParams


class Chat(Struct, frozen=True):
    """A prompt for the chat template."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []
    variables: dict[str, Any] = {}  # the template's own, such as `enable_thinking`
    # The prompt opens the model's turn, or goes on with the last message, or ends after it.
    ending: Literal["new_turn", "continued", "closed"] = "new_turn"


class LastReply(Struct, frozen=True, forbid_unknown_fields=True):
    """The sampled reply that some new messages follow."""

    ids: list[int]
    is_cut: bool = False  # a limit ended it, and not a stop
    call_names: list[str] = []  # of the tools that the messages answer; default: read from `ids`


class ShownToken(Struct, frozen=True):
    """A sampled token or one of its likeliest alternatives, with its text."""

    logprob: float
    id: int
    text: str
    top: "list[ShownToken]" = []


class PromptTooLong(InvalidInput):
    """A text was refused for its length, before all of it was tokenised."""


class Embeddings(Struct, frozen=True):
    """A prompt of embeddings, in place of tokens."""

    rows: bytes  # float32
    count: int


class SessionParams(Struct, frozen=True):
    id: str
    rid: str | None = None  # the request to go on from; none starts afresh
    offset: int | None = None  # keep only so many of its tokens, or drop so many if negative
    replace: bool | None = None  # forget the requests that went on from it before
    drop_previous_output: bool | None = None


class PromptCall(Struct, frozen=True):
    """One prompt, and how to make its `params.n` samples. See `Request` for the other fields."""

    prompt: str | list[int] | Chat | Embeddings
    params: SamplingParams
    logprobs: Logprobs = Logprobs()
    rid: str | None = None  # the caller's id for the request
    images: list[str] = []  # each as base64, a URL or a path
    adapter: str | None = None  # a LoRA adapter's name
    resumed_tokens: int = 0
    stream_interval: int = 0
    processor: Processor | None = None
    hidden_states: Literal["all", "pooled"] | None = None
    routes_from: int | None = None  # -1 is the prompt's last position
    cache_salt: tuple[str, ...] = ()
    replica: int | None = None
    is_logged: bool = True
    skips_queue: bool = False
    max_decode_seconds: float | None = None


class ReplyForm(Struct, frozen=True):
    """How many bytes a dialect writes for each part of a reply, for the limit on their sum."""

    logprob_bytes: int = 0  # a token's own log-probability, or 0 if those are not reported
    entry_bytes: int = 0  # one of a position's top or chosen log-probabilities
    prompt_token_bytes: int = 0  # where each sample repeats its prompt, as ids or text
    vector_bytes: int = 0  # an embedding, or a reward model's scores


ID_BYTES = 7  # with its comma
TEXT_BYTES = 6  # of a usual token
FLOAT_BYTES = 22


class GenerateCall(Struct, frozen=True):
    """Prompts that start together or not at all."""

    prompts: list[PromptCall]
    is_batch: bool = False  # they came as a list, so an error says which one is at fault
    has_one_rid: bool = True  # for the whole call, whose samples are then rid_0, rid_1 and so on
    session: SessionParams | None = None
    server_id: str | None = None  # the call is refused if the server has restarted since
    includes_resumed_text: bool = False
    form: ReplyForm = ReplyForm()


class SampleResult(Struct, frozen=True):
    """A sample as far as it has come. What is `new` was not in its last result."""

    index: int  # among the call's samples, one prompt after another
    id: str
    request: Request
    latest: Output  # for the finish, the versions and the counts
    tokens: list[Token]
    new_tokens: list[Token]
    text: str | None  # None without a tokenizer
    new_text: str
    prompt_scores: list[Token]
    seconds: float  # since it arrived
    size: int  # the estimated bytes of its reply so far

    @property
    def scored_prompt(self) -> list[Token]:
        """The prompt from `logprobs.prompt_start` on, or nothing until all of it is scored.

        The first token has no log-probability, since the scores begin after it.
        """
        prompt, start = self.request.prompt, self.request.logprobs.prompt_start
        if start is None or len(self.prompt_scores) != len(prompt) - start - 1:
            return []
        return [Token(prompt[start], None), *self.prompt_scores]  # type: ignore[arg-type]
