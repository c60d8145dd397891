"""Stop strings and patterns. The engine decides them, so no token after a stop is returned."""

from rollout.engine.scheduling.sequence import Feature
from rollout.errors import InvalidInput
from rollout.protocol.messages import Finish
from rollout.protocol.sampling import SamplingParams
from rollout.text.detokenizer import Vocabulary
from rollout.text.stops import StopMatcher


class StopStrings(Feature):
    def __init__(self, vocabulary: Vocabulary, params: SamplingParams, earlier: list[int]) -> None:
        self._matcher = StopMatcher(vocabulary, params, earlier)

    def on_token(self, token: int) -> Finish | None:
        try:
            return self._matcher.push(token)
        except InvalidInput as error:
            return Finish("error", message=str(error), status=error.status)
