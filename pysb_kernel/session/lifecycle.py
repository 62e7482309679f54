"""Every state of a worker's life, and every way from one to another. Nothing here does I/O.

The state is that of the one process that serves the worker's requests. A forked copy that waits
beside it is always stopped, so a process that takes over begins in `SUSPENDED`:

    a rollback   ... LOSE, REPLACE (by the copy), WAKE
    an undo      SUSPEND, LOSE, REPLACE (by a copy of the copy), WAKE
    a fork cell  SUSPEND, REPLACE (by the copy), WAKE ... LOSE, REPLACE (by the original), WAKE
"""

from enum import Enum, auto


class State(Enum):
    STARTING = auto()
    IDLE = auto()  # It has no request, though its threads may run.
    SUSPENDED = auto()  # All of its processes are stopped.
    COPYING = auto()
    REQUESTED = auto()  # It has a request, and would not yet hear a signal.
    INTERRUPT_WAITS = auto()  # The same, and it is to be interrupted as soon as it would.
    RUNNING = auto()
    OVERDUE = auto()  # Its time is spent. It has a moment to raise, and is then killed.
    REPORTING = auto()  # It has raised, and has a little longer to format the traceback.
    EXITING = auto()
    LOST = auto()  # It has died, or was killed. A copy may take over.
    CLOSED = auto()


class Event(Enum):
    # What the host does.
    REQUEST = auto()
    COPY = auto()
    FINISH = auto()  # It stops waiting for a request or a copy, with a reply or without.
    INTERRUPT = auto()
    TIME_OUT = auto()
    SUSPEND = auto()
    WAKE = auto()
    LOSE = auto()
    REPLACE = auto()
    EXIT = auto()
    CLOSE = auto()
    # What the worker says. It is not trusted to say it at the right time.
    READY = auto()
    STARTED = auto()
    UNWOUND = auto()


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.STARTING: {Event.READY: State.IDLE, Event.LOSE: State.LOST},
    State.IDLE: {
        Event.REQUEST: State.REQUESTED,
        Event.COPY: State.COPYING,
        Event.SUSPEND: State.SUSPENDED,
        Event.EXIT: State.EXITING,
        Event.LOSE: State.LOST,
    },
    State.SUSPENDED: {
        Event.WAKE: State.IDLE,
        Event.REPLACE: State.SUSPENDED,
        Event.LOSE: State.LOST,
    },
    State.COPYING: {Event.FINISH: State.IDLE, Event.LOSE: State.LOST},
    State.REQUESTED: {
        Event.STARTED: State.RUNNING,
        Event.INTERRUPT: State.INTERRUPT_WAITS,
        Event.TIME_OUT: State.OVERDUE,
        Event.FINISH: State.IDLE,
        Event.LOSE: State.LOST,
    },
    State.INTERRUPT_WAITS: {
        Event.STARTED: State.RUNNING,
        Event.INTERRUPT: State.INTERRUPT_WAITS,
        Event.TIME_OUT: State.OVERDUE,
        Event.FINISH: State.IDLE,
        Event.LOSE: State.LOST,
    },
    State.RUNNING: {
        Event.INTERRUPT: State.RUNNING,
        Event.TIME_OUT: State.OVERDUE,
        Event.FINISH: State.IDLE,
        Event.LOSE: State.LOST,
    },
    State.OVERDUE: {
        Event.UNWOUND: State.REPORTING,
        Event.INTERRUPT: State.OVERDUE,
        Event.FINISH: State.IDLE,
        Event.LOSE: State.LOST,
    },
    State.REPORTING: {
        Event.INTERRUPT: State.REPORTING,
        Event.FINISH: State.IDLE,
        Event.LOSE: State.LOST,
    },
    State.EXITING: {Event.LOSE: State.LOST},
    # A request that was under way learns of the end a moment later.
    State.LOST: {
        **dict.fromkeys((Event.INTERRUPT, Event.TIME_OUT, Event.FINISH), State.LOST),
        Event.REPLACE: State.SUSPENDED,
        Event.CLOSE: State.CLOSED,
    },
    State.CLOSED: dict.fromkeys((Event.INTERRUPT, Event.TIME_OUT, Event.FINISH), State.CLOSED),
}


class IllegalTransition(RuntimeError):
    """A fault of the host's own."""


def next_state(state: State, event: Event) -> State:
    if event not in TRANSITIONS[state]:
        raise IllegalTransition(f"A worker that is {state.name} cannot {event.name}.")
    return TRANSITIONS[state][event]
