"""The supervisor's decisions, for every order of events. No process is started."""

import itertools
import signal

import pytest

from train_entry.errors import InputError, StorageError, Superseded
from train_entry.runs.attempts import Attempt, Owner
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import Status
from train_entry.supervision.decisions import (
    Action,
    AttemptState,
    Node,
    SignalReceived,
    TakenOver,
    Tick,
    WorkerFailed,
    attempt_outcome,
    count_failures,
    decide,
    has_lost_the_run,
    outcome_of_own_error,
    should_exit,
)

LOCAL, POD = Node(0, False, 65), Node(0, True, 65)
CRASH, FATAL = Outcome(ending="crashed", reason="a crash"), Outcome(ending="fatal", exit_code=2)
INTERRUPTED, SUCCESS = Outcome(ending="interrupted"), Outcome.success()
SIGTERM, SIGINT = SignalReceived(signal.SIGTERM), SignalReceived(signal.SIGINT)
CAUSES = [SIGTERM, SIGINT, WorkerFailed(CRASH)]
HISTORIES = [order for length in range(5) for order in itertools.product([*CAUSES, TakenOver()], repeat=length)]


def play(node, events):
    """Returns the state after the events, which come a second apart, and all the actions."""
    state, done = AttemptState(), []
    for second, event in enumerate(events):
        state, actions = decide(node, state, event, second)
        done += actions
    return state, done


def kills(node, state, now, has_work_to_save=True):
    return Action.KILL_WORKERS in decide(node, state, Tick(has_work_to_save), now)[1]


@pytest.mark.parametrize("node", [LOCAL, POD])
def test_in_any_order_the_workers_are_asked_to_stop_once_and_only_a_first_signal_is_announced(node):
    for events in HISTORIES:
        _, actions = play(node, events)
        causes = [event for event in events if event in CAUSES]
        assert actions.count(Action.REQUEST_STOP) == bool(causes), events
        assert actions.count(Action.ANNOUNCE_EVICTION) == (causes[:1] in ([SIGTERM], [SIGINT])), events
        assert Action.KILL_WORKERS not in actions


@pytest.mark.parametrize("node", [LOCAL, POD])
def test_in_any_order_a_signal_is_an_eviction_unless_the_run_failed_for_good_or_ended(node):
    for events in HISTORIES:
        state, _ = play(node, events)
        assert attempt_outcome(node, state, FATAL) == FATAL
        if SIGTERM in events or SIGINT in events:
            for said in (CRASH, INTERRUPTED):
                outcome = attempt_outcome(node, state, said)
                assert (outcome.ending, outcome.state, should_exit(outcome)) == ("evicted", "stopped", True)
            assert attempt_outcome(node, state, SUCCESS).ending == "succeeded"
            assert not has_lost_the_run(state)
        else:
            assert not should_exit(attempt_outcome(node, state, INTERRUPTED))
            assert has_lost_the_run(state) == (TakenOver() in events)


def test_in_any_order_a_pod_gets_its_whole_grace_period_to_store_a_checkpoint_and_no_more():
    for events in HISTORIES:
        state, _ = play(POD, events)
        if events.count(SIGINT) > 1 or has_lost_the_run(state):
            assert kills(POD, state, 4), events
        elif events:
            first = next(second for second, event in enumerate(events) if event in CAUSES)
            assert not kills(POD, state, first + 59.9) and kills(POD, state, first + 60), events
            assert kills(POD, state, 4, has_work_to_save=False)
        else:
            assert not kills(POD, state, 1e9, has_work_to_save=False)


def test_a_local_stop_may_take_any_time_unless_a_worker_has_failed():
    assert not kills(LOCAL, play(LOCAL, [SIGINT])[0], 1e9)
    assert kills(LOCAL, play(LOCAL, [SIGINT, WorkerFailed(CRASH)])[0], 61)


@pytest.mark.parametrize(
    ("node", "signals", "error", "code"),
    [
        (POD, [], Superseded(), 143),
        (LOCAL, [], Superseded(), 1),
        (POD, [], StorageError(), 1),
        (POD, [signal.SIGINT], StorageError(), 143),
        (LOCAL, [signal.SIGINT], StorageError(), 130),
        (POD, [signal.SIGTERM], InputError(), 2),
    ],
)
def test_the_exit_code_after_a_supervisors_own_error(node, signals, error, code):
    assert outcome_of_own_error(node, signals, error).exit_code == code


@pytest.mark.parametrize(
    ("endings", "newest_checkpoint", "failures"),
    [
        (["interrupted", "crashed"], 10, 3),
        (["interrupted"], 10, 3),
        ([], 10, 3),
        (["crashed", "evicted"], 10, 2),
        (["crashed"], 11, 0),
    ],
)
def test_failures_count_in_a_row_until_a_new_checkpoint(endings, newest_checkpoint, failures):
    owner = Owner(host="a", pid=1, started=0)
    last = Attempt(id="", owner=owner, status=Status(state="running"), checkpoint_step=10, failures=2)
    outcomes = [Outcome(ending=ending) for ending in endings]
    assert count_failures(last, outcomes, newest_checkpoint).failures == failures
