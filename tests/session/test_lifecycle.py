"""The table of a worker's life, and that real workers go through it."""

import pytest

from pysb_kernel.session import worker
from pysb_kernel.session.lifecycle import TRANSITIONS, Event, IllegalTransition, State, next_state
from tests.support.kernels import make_project
from tests.support.sessions import session_in

PROFILES = """
profiles:
  try: {extends: notebook, state: fork}
  safe: {extends: notebook, checkpoint: true}
  alone: {state: private, eval-timeout: 60s}
"""
REQUEST = "REQUEST STARTED FINISH"


def reachable_from(start):
    found = {start}
    while more := {after for state in found for after in TRANSITIONS[state].values()} - found:
        found |= more
    return found


def test_every_state_can_be_reached_and_leads_to_the_end():
    assert reachable_from(State.STARTING) == set(State)
    assert all(State.CLOSED in reachable_from(state) for state in State)


@pytest.mark.parametrize("state", [s for s in State if s not in (State.LOST, State.CLOSED)])
def test_a_living_worker_can_be_lost_at_any_time(state):
    assert next_state(state, Event.LOSE) is State.LOST


def test_a_suspended_worker_is_given_no_request():
    with pytest.raises(IllegalTransition, match="SUSPENDED cannot REQUEST"):
        next_state(State.SUSPENDED, Event.REQUEST)


@pytest.mark.parametrize(
    ("cell", "life"),
    [
        ("1", REQUEST),
        ("%%sandbox alone\n1", f"WAKE {REQUEST} SUSPEND"),
        ("%%sandbox try\n1", f"COPY FINISH SUSPEND REPLACE WAKE {REQUEST} LOSE REPLACE WAKE"),
        (
            "%%sandbox safe\nimport os; os._exit(1)",
            "COPY FINISH REQUEST STARTED LOSE FINISH REPLACE WAKE",
        ),
    ],
)
def test_a_cell_takes_its_worker_through_the_table(session, monkeypatch, cell, life):
    events = []

    def recording(state, event):
        if event is not Event.READY:  # A spare worker may be starting meanwhile.
            events.append(event.name)
        return next_state(state, event)

    session.run("1")  # After this cell, no copy is made ahead.
    monkeypatch.setattr(worker, "next_state", recording)
    session.run(cell)
    assert events[: len(life.split())] == life.split()


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with session_in(make_project(tmp_path_factory.mktemp("life"), PROFILES)) as session:
        session.run("%%sandbox alone\n1")
        yield session
