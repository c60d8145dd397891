"""Embeddings and the scores of reward models: SGLang's `/encode`, and OpenAI's `/v1/embeddings`."""

import base64
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from rollout.dialects.common import Endpoint, RequestId, each_of, read_prompts, read_texts_or_ids
from rollout.errors import InvalidInput, RolloutError, Unavailable
from rollout.protocol.generation import (
    FLOAT_BYTES,
    GenerateCall,
    PromptCall,
    ReplyForm,
    SampleResult,
)
from rollout.protocol.sampling import SamplingParams
from rollout.protocol.settings import Count

REFUSED = ("input_embeds", "image_data", "embedding_add_special_tokens")
_NO_OUTPUT = SamplingParams(max_new_tokens=0)


class _PoolingBody(Struct, kw_only=True):
    """The fields that both routes have."""

    rid: RequestId | list[RequestId] | None = None
    lora_path: str | None = None
    dimensions: Count | None = None

    def _call(
        self, prompts: list[Any], is_batch: bool, model: str, number_bytes: int, endpoint: Endpoint
    ) -> GenerateCall:
        spec = endpoint.spec
        if spec.task == "generate":
            raise InvalidInput(
                "this model generates: start it with --is-embedding to get embeddings"
            )
        if self.dimensions and (spec.task != "embed" or self.dimensions > spec.hidden_size):
            raise InvalidInput(
                f"dimensions: only an embedding can be cut, to at most {spec.hidden_size}"
            )
        endpoint.check_batch(len(prompts))
        adapter = endpoint.adapter_named_by(model) or self.lora_path
        calls = [
            PromptCall(prompt, _NO_OUTPUT, rid=rid, adapter=adapter, hidden_states="pooled")
            for prompt, rid in zip(prompts, each_of("rid", self.rid, len(prompts)), strict=True)
        ]
        width = self.dimensions or (spec.hidden_size if spec.task == "embed" else spec.num_labels)
        form = ReplyForm(vector_bytes=width * number_bytes)
        return GenerateCall(calls, is_batch, has_one_rid=isinstance(self.rid, str), form=form)


def _vectors(
    results: list[SampleResult], endpoint: Endpoint, dimensions: int | None
) -> Iterator[np.ndarray]:
    """Return each prompt's scores, or else its last hidden state, normalised."""
    vectors = [np.frombuffer(each.latest.hidden_states, "<f4")[:dimensions] for each in results]
    for vector in vectors:  # all of them, before the reply begins
        if not len(vector):
            raise Unavailable("the request was interrupted before its end: send it again")
        if not np.isfinite(vector).all():
            raise RolloutError("the model's output is not finite")
    if endpoint.spec.task != "embed":
        return iter(vectors)
    return (vector / max(np.linalg.norm(vector), np.float32(1e-12)) for vector in vectors)


class EncodeBody(_PoolingBody, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    return_prompt_token_ids: bool = False
    encoding_format: Literal["float"] = "float"

    def to_call(self, endpoint: Endpoint) -> GenerateCall:
        return self._call(*read_prompts(self.text, self.input_ids), "", FLOAT_BYTES, endpoint)

    def replies(self, results: list[SampleResult], endpoint: Endpoint) -> Iterator[dict[str, Any]]:
        def reply(result: SampleResult, vector: np.ndarray) -> dict[str, Any]:
            meta = {
                "id": result.id,
                "prompt_tokens": len(result.request.prompt),
                "weight_version": result.latest.version,
            }
            ids = (
                {"prompt_token_ids": result.request.prompt} if self.return_prompt_token_ids else {}
            )
            return {"embedding": vector.tolist(), "meta_info": meta} | ids

        return map(reply, results, _vectors(results, endpoint, self.dimensions))


class EmbeddingsBody(_PoolingBody, kw_only=True):
    input: str | list[str | int | list[int]]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"

    def to_call(self, endpoint: Endpoint) -> GenerateCall:
        number_bytes = FLOAT_BYTES if self.encoding_format == "float" else 6
        return self._call(*read_texts_or_ids(self.input), self.model, number_bytes, endpoint)

    def reply(self, results: list[SampleResult], endpoint: Endpoint) -> dict[str, Any]:
        def spell(vector: np.ndarray) -> Any:
            if self.encoding_format == "float":
                return vector.tolist()
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        vectors = _vectors(results, endpoint, self.dimensions)
        data = (
            {"object": "embedding", "index": index, "embedding": spell(vector)}
            for index, vector in enumerate(vectors)
        )
        tokens = sum(len(result.request.prompt) for result in results)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.model, "usage": usage}
