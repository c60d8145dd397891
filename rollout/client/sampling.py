"""Tokenise and sample on a fleet, in spite of interrupts and lost servers."""

import asyncio
import base64
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import convert
from msgspec.structs import asdict

from rollout.client.connection import encode_json
from rollout.client.fleet import Fleet
from rollout.client.routing import FleetRouter
from rollout.data.sample import Sample
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat, LastReply, PromptTooLong, ShownToken
from rollout.protocol.replay import Draw, Numerics, Support
from rollout.protocol.sampling import SamplingParams

_ENVELOPE_BYTES = 512  # of a body, around its prompts


@dataclass
class TimeBudget:
    """A sample spends it only while a server decodes for it."""

    seconds: float


@dataclass
class TokenReport:
    """It receives a sample's tokens with their texts, and so many alternatives for each."""

    top: int
    tokens: list[ShownToken] = field(default_factory=list)

    def add(self, entries: list[Any], tops: list[Any] | None) -> None:
        for entry, top in zip(entries, tops or [[]] * len(entries), strict=True):
            logprob, token, text = entry
            self.tokens.append(ShownToken(logprob, token, text, [ShownToken(*x) for x in top]))


def _tokenize_body(prompt: str | list[int] | Chat) -> dict[str, Any]:
    if isinstance(prompt, list):
        return {"input_ids": prompt}
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {
        "messages": prompt.messages,
        "tools": prompt.tools,
        "chat_template_kwargs": prompt.variables,
        "continue_final_message": prompt.ending == "continued",
        "add_generation_prompt": prompt.ending != "closed",
    }


def _kept_sets(meta: dict[str, Any]) -> list[list[int]]:
    ids, offsets = (
        np.frombuffer(base64.b64decode(meta[key]), "<i4").tolist()
        for key in ("top_p_token_ids", "top_p_token_offsets")
    )
    return [ids[start:end] for start, end in itertools.pairwise(offsets)]


def _supports(meta: dict[str, Any]) -> list[Support]:
    masks = list(map(base64.b64decode, meta.get("output_token_masks", ())))
    return [
        Support(None if mask is None else masks[mask], kept, base64.b64decode(ids))
        for mask, kept, ids in meta.get("output_token_supports", ())
    ]


def _numerics_by_token(meta: dict[str, Any]) -> list[Numerics | None]:
    found: list[Numerics | None] = [convert(meta["numerics"], Numerics)] * meta["completion_tokens"]
    for index in meta["old_kv_tokens"]:
        found[index] = None
    return found


@dataclass(frozen=True)
class ScoredOutput:
    logprobs: list[float]
    version: str  # of the weights that gave them
    numerics: Numerics


class FleetSampler:
    def __init__(self, fleet: Fleet, max_retries: int, max_in_flight: int) -> None:
        self.fleet = fleet
        self.router = FleetRouter(fleet, max_retries)
        self._slots = asyncio.Semaphore(max_in_flight)

    async def tokenize(
        self,
        prompt: str | list[int] | Chat,
        after_reply: LastReply | bool = False,
        images: Sequence[str] = (),
    ) -> list[int]:
        if isinstance(prompt, list) and not images:
            return prompt
        body = _tokenize_body(prompt) | {"after_reply": after_reply}
        async with self._slots:
            if images:
                return (await self.router.post("/tokenize", body | {"image_data": list(images)}))[
                    "tokens"
                ]
            (found,) = await self._tokenize_batch([body])
        if isinstance(found, InvalidInput):
            raise found
        return found

    async def tokenize_many(self, prompts: list[str | Chat]) -> list[list[int] | InvalidInput]:
        """Each prompt's ids, or why it has none. It takes one round trip, if the limits allow."""
        return await self._tokenize_batch(list(map(_tokenize_body, prompts)))

    async def _tokenize_batch(self, bodies: list[dict[str, Any]]) -> list[list[int] | InvalidInput]:
        try:
            # A server hangs up on a body that is too large, and would then be taken for lost.
            most = (await self.fleet.model_info())["max_body_bytes"]
            if len(encode_json(bodies)) + _ENVELOPE_BYTES > most:
                raise PromptTooLong("the prompt is larger than a server's --max-body-bytes")
            reply = await self.router.post("/tokenize", {"batch": bodies})
        except InvalidInput as error:
            if not (half := len(bodies) // 2):
                return [error] * len(bodies)
            return await self._tokenize_batch(bodies[:half]) + await self._tokenize_batch(
                bodies[half:]
            )
        return [
            x["tokens"]
            if "tokens" in x
            else (PromptTooLong if x["too_long"] else InvalidInput)(x["error"])
            for x in reply["results"]
        ]

    async def ending_of(self, prompt: list[int]) -> str:
        """Enough of a prompt's last text to show a tag that opens reasoning."""
        body = {"tokens": prompt[-16:], "skip_special_tokens": False}
        return (await self.router.post("/detokenize", body))["text"]

    async def score(
        self,
        prompt: list[int],
        output: list[int],
        temperature: float,
        images: Sequence[str] = (),
        skips_queue: bool = False,
    ) -> ScoredOutput:
        """The output's log-probabilities under the model's own distribution."""
        ids, body = prompt + output, {"return_logprob": True, "image_data": list(images) or None}
        # A request must leave room for one more token, so a full context's last is asked for apart.
        is_full = len(ids) == (await self.fleet.model_info())["token_limit"]
        scoring = {
            "input_ids": ids[:-1] if is_full else ids,
            "sampling_params": {"max_new_tokens": int(is_full), "temperature": temperature},
            "logprob_start_len": len(prompt) - 1,
            "input_logprob_temperature": temperature,
            "token_ids_logprob": ids[-1:] if is_full else None,
            "return_replay": True,
            "skip_queue": skips_queue and not is_full,
        }
        with self.router.member_of(group := hash(tuple(prompt))):
            while True:
                meta = (await self.router.post("/generate", body | scoring, group))["meta_info"]
                if meta["finish_reason"]["type"] != "abort":
                    break
        entries = meta["input_token_logprobs"][1:]
        entries += meta["output_token_ids_logprobs"][0] if is_full else []
        numerics = convert(meta["numerics"], Numerics)
        return ScoredOutput([entry[0] for entry in entries], meta["weight_version"], numerics)

    async def sample(
        self,
        prompt: list[int],
        params: SamplingParams,
        group: Hashable,
        resume: bool = True,
        unmasked: bool = False,
        budget: TimeBudget | None = None,
        kept: list[list[int]] | None = None,
        images: Sequence[str] = (),
        finish: dict[str, Any] | None = None,
        replay: bool = False,
        report: TokenReport | None = None,
    ) -> Sample:
        """After an interrupt, ask for the rest with the same seed, until the sample has ended.

        `kept` receives the ids that each token was drawn from, and the log-probabilities are then
        normalised over those. `finish` receives the server's `finish_reason`. With `replay` they
        are those of the distribution that was sampled from, and the sample says which that was.
        """
        ids: list[int] = []
        logprobs: list[float] = []
        versions: list[str | None] = []
        supports, numerics = list[Support](), list[Numerics | None]()
        key = "output_token_unmasked_logprobs" if unmasked else "output_token_logprobs"
        most = params.max_new_tokens
        cached = None
        if report:
            report.tokens.clear()  # of an attempt that found no server
        extras = {} if kept is None else {"custom_params": {"return_top_p_token_ids": True}}
        async with self._slots:
            while True:
                left = None if most is None else most - len(ids)
                body = {
                    "input_ids": prompt + ids,
                    "sampling_params": asdict(params) | extras | {"max_new_tokens": left},
                    "resumed_tokens": len(ids),
                    "image_data": list(images) or None,
                    "return_logprob": True,
                    "return_resumed_text": True,
                    "return_unmasked_logprob": unmasked,
                    "return_replay": replay,
                    "max_decode_seconds": max(budget.seconds, 0.0) if budget else None,
                }
                if report:
                    body |= {"top_logprobs_num": report.top, "return_text_in_logprobs": True}
                reply = await self.router.post("/generate", body, group)
                meta = reply["meta_info"]
                prompt = prompt[: meta["prompt_tokens"] - len(ids)]  # see --allow-auto-truncate
                ids += reply["output_ids"]
                logprobs += [entry[0] for entry in meta[key]]
                if report:
                    report.add(meta["output_token_logprobs"], meta.get("output_top_logprobs"))
                if kept is not None:
                    kept += _kept_sets(meta)
                if replay:
                    supports += _supports(meta)
                    numerics += _numerics_by_token(meta)
                for span in meta["weight_versions"]:
                    versions += [span["version"]] * (span["end"] - span["start"])
                cached = meta["cached_tokens"] if cached is None else cached
                ending = meta["finish_reason"]
                reason: Any = "abort" if ending.get("interrupted") else ending["type"]
                if budget:
                    budget.seconds -= meta["decode_seconds"]
                    reason = (
                        "timeout" if reason == "abort" and budget.seconds <= 0 and ids else reason
                    )
                if reason != "abort" or not resume:
                    break
        if finish is not None:
            finish.update(ending)
        reported = SamplingParams(temperature=params.temperature) if unmasked else params
        return Sample(
            prompt_ids=prompt,
            output_ids=ids,
            logprobs=logprobs,
            versions=versions,
            text=reply.get("text"),
            finish_reason=reason,
            sampling_seed=meta["sampling_seed"],
            weight_version=versions[-1] or "" if versions else meta["weight_version"],
            cached_tokens=cached,
            reasoning_length=meta.get("reasoning_length", 0),
            draws=[Draw(0, len(ids), reported, supports)] if replay else [],
            numerics=numerics,
        )
