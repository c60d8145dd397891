"""The kinds and states of a weight transaction, and its table of transitions."""

from enum import Enum, StrEnum, auto


class Kind(StrEnum):
    """What ends a transaction. SGLang's routes have no call for that, so it is inferred."""

    SINGLE = auto()  # its one call
    EXPLICIT = auto()  # /end_weight_update
    IMPLICIT = auto()  # SGLang's buckets during a pause: /continue_generation
    GATHERING = auto()  # SGLang's buckets outside a pause: the one that completes the model


class State(Enum):
    WAITING = auto()  # for the trainer; only here does --weight-update-timeout run
    RECEIVING = auto()  # at least one bucket is arriving
    COMMITTING = auto()  # the staged weights are being checked or switched
    FAILED = auto()  # its weights are dropped, but it stays so that later buckets are refused
    CLOSED = auto()


class Event(Enum):
    BUCKET_BEGAN = auto()
    BUCKETS_ENDED = auto()  # none is arriving any more
    AMEND = auto()  # a call changes the label or the adapters
    COMMIT = auto()
    NOT_SWITCHED = auto()  # the commit was only a check, or was cancelled
    SWITCHED = auto()
    FAIL = auto()
    CLOSE = auto()


# An event that a state does not list is refused. `Transaction.refusal` says why.
TRANSITIONS: dict[State, dict[Event, State]] = {
    State.WAITING: {
        Event.BUCKET_BEGAN: State.RECEIVING,
        Event.AMEND: State.WAITING,
        Event.COMMIT: State.COMMITTING,
        Event.FAIL: State.FAILED,
        Event.CLOSE: State.CLOSED,
    },
    State.RECEIVING: {
        Event.BUCKET_BEGAN: State.RECEIVING,
        Event.BUCKETS_ENDED: State.WAITING,
        Event.AMEND: State.RECEIVING,
        Event.FAIL: State.FAILED,
        Event.CLOSE: State.CLOSED,
    },
    State.COMMITTING: {
        Event.NOT_SWITCHED: State.WAITING,
        Event.SWITCHED: State.CLOSED,
        Event.FAIL: State.FAILED,
    },
    State.FAILED: {Event.CLOSE: State.CLOSED},
    State.CLOSED: {},
}
