"""Tell an error that a limit caused, which is an outcome to score, from a fault in an agent's code.

Frameworks are never imported, so their errors are known by the names of their classes.
"""

import json
import subprocess

from rollout.errors import InvalidInput
from trainer_bridge.episodes.conversation import OutOfTokens
from trainer_bridge.episodes.trace import Trace

# The agent has used up its framework's turns.
_OUT_OF_TURNS = {
    "MaxTurnsExceeded",  # OpenAI Agents
    "UsageLimitExceeded",  # Pydantic AI
    "GraphRecursionError",  # LangGraph
    "AgentMaxStepsError",  # smolagents
    "LlmCallsLimitExceededError",  # Google ADK
}
# A reply could not be read. That is the limit's doing only if a reply was cut off.
_UNREADABLE_REPLY = {
    "LengthFinishReasonError",  # openai
    "ModelBehaviorError",  # OpenAI Agents
    "UnexpectedModelBehavior",  # Pydantic AI
    "OutputParserException",  # LangChain
    "IncompleteOutputException",  # Instructor
    "MaxTokensReachedException",  # Strands
}
# These are mistakes, even if they were raised while a limit's error was being handled.
_MISTAKES = (NameError, AttributeError, TypeError, ImportError, LookupError, ArithmeticError)


def _is_bad_request(error: BaseException) -> bool:
    """Whether it is some HTTP client's form of a 400, or the exit of an agent's own process."""
    owners = error, getattr(error, "response", None)
    statuses = [
        getattr(owner, name, None) for owner in owners for name in ("status_code", "status")
    ]
    return 400 in statuses or isinstance(error, subprocess.CalledProcessError)


def _fails_to_parse(error: BaseException, cut_texts: list[str]) -> bool:
    if isinstance(error, json.JSONDecodeError):
        return any(error.doc.strip() in text for text in cut_texts)
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        return bool(cut_texts) and all(each["type"] == "json_invalid" for each in error.errors())
    return False


def is_caused_by_a_limit(error: BaseException, trace: Trace, is_context_spent: bool) -> bool:
    """`is_context_spent` says that the episode's address has refused a call as too long."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_caused_by_a_limit(each, trace, is_context_spent) for each in error.exceptions)
    if isinstance(error, (*_MISTAKES, InvalidInput)):
        return False
    continued = {turn.parent for turn in trace.turns}
    last_replies = (turn.reply for turn in trace.turns if turn not in continued)
    cut_texts = [reply.text or "" for reply in last_replies if reply.finish_reason == "length"]
    names = {kind.__name__ for kind in type(error).__mro__}
    if (
        isinstance(error, OutOfTokens)
        or names & _OUT_OF_TURNS
        or (cut_texts and names & _UNREADABLE_REPLY)
        or (is_context_spent and _is_bad_request(error))
        or _fails_to_parse(error, cut_texts)
    ):
        return True
    cause = error.__cause__ or error.__context__  # frameworks wrap their clients' errors
    return cause is not None and is_caused_by_a_limit(cause, trace, is_context_spent)
