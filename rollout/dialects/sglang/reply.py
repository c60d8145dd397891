"""A call's results in the form of `/generate`'s replies."""

from typing import Any

from rollout.dialects.common import Endpoint
from rollout.dialects.meta_info import MetaInfos
from rollout.dialects.sglang.body import GenerateBody
from rollout.protocol.generation import GenerateCall, SampleResult


class Replies:
    """`render` gives lazy JSON, which must be written before the same sample's next."""

    def __init__(self, body: GenerateBody, call: GenerateCall, endpoint: Endpoint) -> None:
        self.is_list = call.is_batch or call.prompts[0].params.n > 1
        self._body = body
        self._meta_infos = MetaInfos(endpoint, body.stream, body.return_text_in_logprobs)

    def render(self, result: SampleResult) -> dict[str, Any]:
        request = result.request
        only_new = self._meta_infos.only_new
        wanted = self._body.return_logprob
        wanted = wanted[result.index // request.params.n] if isinstance(wanted, list) else wanted
        ids = [token.id for token in (result.new_tokens if only_new else result.tokens)]
        reply = {"output_ids": ids, "meta_info": self._meta_infos.render(result, wanted)}
        if self._body.return_prompt_token_ids:
            reply["prompt_token_ids"] = request.prompt
        if result.text is None:
            return reply | {"token_ids": ids}
        return {"text": result.new_text if only_new else result.text} | reply
