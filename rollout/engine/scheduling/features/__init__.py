"""What only some requests ask for. Each feature has a file here, and a line in `features_of`.

Only `Drafts` is attached elsewhere, by `Speculation.join`.
"""

from rollout.engine.scheduling.features.grammar import GrammarMask
from rollout.engine.scheduling.features.hidden_states import HiddenStates
from rollout.engine.scheduling.features.inputs import (
    CacheSalt,
    ImageInputs,
    LoraChoice,
    PromptEmbeddings,
)
from rollout.engine.scheduling.features.logits import LogitBias, LogitProcessor, Penalties
from rollout.engine.scheduling.features.routes import RoutedExperts
from rollout.engine.scheduling.features.scoring import PromptScores
from rollout.engine.scheduling.features.stop_strings import StopStrings
from rollout.engine.scheduling.features.time_limit import Pace, TimeLimit
from rollout.engine.scheduling.grammars import Grammars
from rollout.engine.scheduling.sequence import Feature
from rollout.protocol.messages import Request
from rollout.protocol.sampling import as_list
from rollout.text.detokenizer import Vocabulary


def features_of(
    request: Request, vocabulary: Vocabulary | None, grammars: Grammars | None, pace: Pace
) -> list[Feature]:
    """Raises `InvalidInput` if the request's earlier tokens do not follow its grammar."""
    params = request.params
    features = list[Feature]()
    if request.images:
        features.append(ImageInputs(request.images))
    if request.adapter:
        features.append(LoraChoice(request.adapter.key))
    if request.embeddings:
        features.append(PromptEmbeddings(request.embeddings, len(request.prompt)))
    if request.logprobs.prompt_start is not None:
        features.append(PromptScores(request.prompt, request.logprobs.prompt_start))
    if request.hidden_states:
        features.append(HiddenStates(request))
    if request.routes_from is not None:
        features.append(RoutedExperts(request.routes_from))
    if request.cache_salt:
        features.append(CacheSalt(request.cache_salt))
    if params.penalises:
        features.append(Penalties(request.earlier, len(request.prompt)))
    if request.bias:
        features.append(LogitBias(request.bias))
    if request.processor:
        features.append(LogitProcessor(request.processor, request.prompt))
    if vocabulary and (as_list(params.stop) or as_list(params.stop_regex)):
        features.append(StopStrings(vocabulary, params, request.earlier))
    if grammars and request.grammar:
        features.append(GrammarMask(grammars.start(request.grammar, request.earlier), request))
    if request.max_decode_seconds is not None:
        features.append(TimeLimit(request.max_decode_seconds, pace))
    return features
