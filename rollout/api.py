"""`rollout.Engine`: the server's front end and engine, without HTTP."""

import asyncio
import contextlib
import os
import tempfile
import weakref
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypeVar

from msgspec.structs import asdict, fields

from rollout.data.images import as_base64, split_with_images
from rollout.data.prompts import Prompt, Row, as_prompt, for_template, listed_prompts
from rollout.data.sample import Sample
from rollout.errors import (
    InvalidInput,
    RolloutError,
    Unavailable,
    as_keywords,
    checks_keywords,
    refuse_unknown,
)
from rollout.frontend.frontend import Frontend
from rollout.frontend.requests import LiveRequest
from rollout.frontend.updates.options import UpdatePolicy
from rollout.protocol.generation import PromptCall, SampleResult
from rollout.protocol.messages import ExpandedPrompt, InFlight, Logprobs, Request
from rollout.protocol.sampling import Natural, SamplingParams, checked_params
from rollout.protocol.settings import HTTP_ONLY, Settings
from rollout.protocol.validation import convert
from rollout.protocol.weight_commands import Files
from rollout.runtime.loop_thread import LoopThread, other_tasks
from rollout.text.detokenizer import Vocabulary
from rollout.text.output import reasoning_length_of

if TYPE_CHECKING:
    from torch import Tensor

Result = TypeVar("Result")


async def generate_samples(frontend: Frontend, requests: list[Request]) -> list[Sample]:
    generation = await frontend.submit(list(map(LiveRequest, requests)))
    return [_as_sample(each, frontend.vocabulary) for each in await generation.finished()]


def _as_sample(result: SampleResult, vocabulary: Vocabulary | None) -> Sample:
    request, latest = result.request, result.latest
    assert latest.finish is not None and latest.finish.type != "error"
    is_scored = request.logprobs.prompt_start is not None
    return Sample(
        prompt_ids=list(request.prompt),
        output_ids=[token.id for token in result.tokens],
        logprobs=[token.logprob for token in result.tokens],
        versions=[span.version for span in latest.spans for _ in range(span.start, span.end)],
        text=result.text,
        finish_reason=latest.finish.type,
        sampling_seed=request.seed,
        weight_version=latest.version,
        cached_tokens=latest.cached_tokens,
        prompt_logprobs=[token.logprob for token in result.prompt_scores] if is_scored else None,
        reasoning_length=reasoning_length_of(vocabulary, result),
    )


@contextlib.contextmanager
def _naming_keywords() -> Iterator[None]:
    """The front end and the engine name settings by their flags, which `Engine` does not take."""
    try:
        yield
    except RolloutError as error:
        error.args = (as_keywords(str(error), Settings.__struct_fields__),)
        raise


async def _awaited_naming_keywords(work: Coroutine[Any, Any, Result]) -> Result:
    with _naming_keywords():
        return await work


def _refuse_http_settings(settings: Settings) -> None:
    for field in fields(Settings):
        if field.name in HTTP_ONLY and getattr(settings, field.name) != field.default:
            raise InvalidInput(f"{field.name} has no effect on an Engine, only on `rollout serve`")


async def _start_frontend(settings: Settings) -> Frontend:
    frontend = Frontend(settings)
    await frontend.start()
    return frontend


async def _shut_down(frontend: Frontend | None) -> None:
    if frontend:
        frontend.close()
    while others := other_tasks():  # let every waiting caller get its error before the loop ends
        await asyncio.wait(others)


class Engine:
    """Generates in a process of its own. Any thread may call any method.

    >>> with Engine(model_path="HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    ...     samples = engine.generate(["Once upon a time"], n=4, max_new_tokens=32)
    """

    @_naming_keywords()
    def __init__(self, settings: Settings | None = None, /, **options: Any) -> None:
        """`options` are fields of `Settings`, and replace those in `settings`."""
        refuse_unknown(options, Settings.__struct_fields__)
        paths = {k: os.fspath(v) for k, v in options.items() if isinstance(v, os.PathLike)}
        self.settings = convert((asdict(settings) if settings else {}) | options | paths, Settings)
        _refuse_http_settings(self.settings)
        self._loop = loop = LoopThread("engine")
        try:
            self._frontend = frontend = loop.run(_start_frontend(self.settings))
        except BaseException:
            loop.close(_shut_down(None))
            raise
        self._finalizer = weakref.finalize(self, lambda: loop.close(_shut_down(frontend)))

    @_naming_keywords()
    def _start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        try:
            self._frontend.require_ready()
        except Unavailable:
            work.close()
            raise
        return self._loop.start(_awaited_naming_keywords(work))

    @_naming_keywords()
    def submit(
        self,
        prompts: Prompt | Row | Sequence[Prompt | Row],
        params: SamplingParams | None = None,
        /,
        *,
        score_prompt: bool = False,
        resumed_tokens: int = 0,
        **sampling: Any,
    ) -> Future[list[Sample]]:
        """As `generate`, without waiting. Cancelling the future ends its requests."""
        refuse_unknown(
            sampling, [*SamplingParams.__struct_fields__, "score_prompt", "resumed_tokens"]
        )
        params = checked_params(params, sampling)
        resumed = convert(resumed_tokens, Natural, "resumed_tokens")
        builder = self._frontend.builder
        logprobs = Logprobs(0 if score_prompt else None)
        requests = []
        for index, each in enumerate(listed_prompts(prompts)):
            expanded = self._encode(each, f"prompts[{index}]")
            call = PromptCall(expanded.prompt, params, logprobs, resumed_tokens=resumed)
            requests += builder.requests(call, expanded)
        return self._start(generate_samples(self._frontend, requests))

    def _encode(self, given: Any, field: str) -> ExpandedPrompt:
        frontend = self._frontend
        images: list[Any] = []
        if (has_vision := frontend.model.spec.has_vision) or isinstance(given, Mapping):
            prompt, row, images = split_with_images(given, None, has_vision)
        else:
            prompt, row = as_prompt(given, field), {}
        prepared = for_template(prompt, row, None, is_from_arrow=False)
        if images:
            return self._start(frontend.expand(prepared, as_base64(images))).result()
        return ExpandedPrompt(frontend.builder.encode(prepared), [])

    def generate(
        self,
        prompts: Prompt | Row | Sequence[Prompt | Row],
        params: SamplingParams | None = None,
        /,
        *,
        score_prompt: bool = False,
        resumed_tokens: int = 0,
        **sampling: Any,
    ) -> list[Sample]:
        """Sample `n` times from each prompt: a text, token ids, chat messages or a data set's row.

        `sampling` are fields of `SamplingParams`. The result is flat, one prompt after another.
        """
        future = self.submit(
            prompts, params, score_prompt=score_prompt, resumed_tokens=resumed_tokens, **sampling
        )
        try:
            return future.result()
        finally:
            future.cancel()  # so that the requests end if Ctrl-C broke the wait

    def interrupt(self) -> int:
        """End every request with its partial output, and return how many there were."""
        return self._start(self._frontend.interrupt()).result()

    @checks_keywords
    def update_weights(
        self,
        source: "str | os.PathLike[str] | Mapping[str, Tensor]",
        *,
        weight_version: str | None = None,
        in_flight: InFlight = "abort",
        partial: bool = False,
        checksum: str | None = None,
    ) -> str:
        """Switch to a checkpoint or a state dict, whole or not at all. Returns the new version."""
        options = {"weight_version": weight_version, "in_flight": in_flight}
        policy = convert(options | {"partial": partial, "checksum": checksum}, UpdatePolicy)
        if isinstance(source, str | os.PathLike):
            work = self._frontend.update_from_disk(os.fspath(source), policy)
        elif isinstance(source, Mapping):
            work = self._update_from_tensors(source, policy)
        else:
            raise InvalidInput("source must be a checkpoint's path or a state dict")
        switched = self._start(work).result()
        assert switched is not None
        return switched.weight_version

    async def _update_from_tensors(
        self, tensors: "Mapping[str, Tensor]", policy: UpdatePolicy
    ) -> Any:
        with tempfile.TemporaryDirectory(dir=self._frontend.engine.folder) as folder:
            async with self._frontend.updates.bucket() as bucket:
                bucket.source = Files(
                    await asyncio.to_thread(_save_each, tensors, folder), is_private=True
                )
                bucket.policy = policy
        return bucket.switched

    @property
    def weight_version(self) -> str:
        return self._frontend.engine.status.weight_version

    def weights_checksum(self) -> str:
        return self._start(self._frontend.checksum()).result()[0]

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _save_each(tensors: "Mapping[str, Tensor]", folder: str) -> list[str]:
    """Each tensor gets its own file, since safetensors refuses tied tensors in one file."""
    from safetensors.torch import save_file
    from torch import Tensor

    paths = [os.path.join(folder, f"{index}.safetensors") for index in range(len(tensors))]
    for path, (name, tensor) in zip(paths, tensors.items(), strict=True):
        if not isinstance(tensor, Tensor):
            raise InvalidInput(f"{name!r} is not a tensor")
        save_file({name: tensor.detach().cpu().contiguous()}, path)
    return paths
