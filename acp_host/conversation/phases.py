"""What a session's owner is doing, and every way in which that can change.

A turn begins only from IDLE, so there is one at a time, and none while the session is being
closed. Nothing leads back from STOPPING. A step that is not listed leaves the phase as it is:
it reports the end of something that a close or a stop has overtaken.
"""

from enum import Enum, auto
from typing import Final


class Phase(Enum):
    IDLE = auto()
    FETCHING = auto()  # reading the oldest held prompt from the log
    PREPARING = auto()  # opening the session in a wrapped agent, whose own turns come first
    RUNNING = auto()
    CLOSING = auto()  # ending all work and freeing the backend, after which it can go on
    STOPPING = auto()  # the same, for good
    STOPPED = auto()

    def after(self, step: Step) -> Phase:
        return _TRANSITIONS[self].get(step, self)

    @property
    def takes_commands(self) -> bool:
        """Once stopped, it still logs them, for the next owner to act on."""
        return self not in (Phase.CLOSING, Phase.STOPPING)

    @property
    def is_final(self) -> bool:
        return self in (Phase.STOPPING, Phase.STOPPED)


class Step(Enum):
    FETCH = auto()
    FETCHED = auto()
    PREPARE = auto()
    PREPARED = auto()
    BEGIN_TURN = auto()
    TURN_ENDED = auto()
    CLOSE = auto()
    CLOSED = auto()
    CLOSE_ABANDONED = auto()  # its client left before the turn had ended
    STOP = auto()
    STOPPED = auto()


_ENDS: Final = {Step.CLOSE: Phase.CLOSING, Step.STOP: Phase.STOPPING}
_TRANSITIONS: Final[dict[Phase, dict[Step, Phase]]] = {
    Phase.IDLE: {
        Step.FETCH: Phase.FETCHING,
        Step.PREPARE: Phase.PREPARING,
        Step.BEGIN_TURN: Phase.RUNNING,
        **_ENDS,
    },
    Phase.FETCHING: {Step.FETCHED: Phase.IDLE, **_ENDS},
    Phase.PREPARING: {Step.PREPARED: Phase.IDLE, **_ENDS},
    Phase.RUNNING: {Step.TURN_ENDED: Phase.IDLE, **_ENDS},
    Phase.CLOSING: {
        Step.CLOSED: Phase.IDLE,
        Step.CLOSE_ABANDONED: Phase.RUNNING,
        Step.STOP: Phase.STOPPING,
    },
    Phase.STOPPING: {Step.STOPPED: Phase.STOPPED},
    Phase.STOPPED: {},
}
