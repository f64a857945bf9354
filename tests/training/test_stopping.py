import json
import os
import re
import signal
import time

import pytest

from megadiff.training.stopping import EXIT_S, Stop, StopRequest
from megadiff.training.watchdog import Watchdog
from tests.cluster.nodes import wait_for
from tests.training.faults import Before, Signal, hang, wrap

LEARNER = "megadiff.training.learner:Learner"


@pytest.mark.parametrize(
    ("target", "nth", "number", "step"),
    [
        ("megadiff.training.run:preflight", 1, signal.SIGTERM, 0),
        (f"{LEARNER}.initialise", 1, signal.SIGUSR1, 0),
        (f"{LEARNER}.step", 3, signal.SIGINT, 3),
        (f"{LEARNER}.snapshot", 1, signal.SIGUSR1, 5),
        (f"{LEARNER}.validate", 1, signal.SIGTERM, 6),
    ],
)
def test_a_signal_to_one_rank_stops_all_with_progress_saved(
    run, unbroken, target, nth, number, step
):
    fault = Before(target, nth, Signal(number), rank=1)
    result = run.train(ranks=2, fault=fault)
    assert (result["state"], result["step"]) == ("interrupted", step)
    assert (result["checkpoint"] or "0").endswith(str(step))
    assert json.loads((run.dir / "status.json").read_text())["state"] == "interrupted"
    assert run.curve == unbroken(2).curve[:step]


def test_a_rank_whose_torchrun_has_died_asks_to_stop(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    with Watchdog(0, 600, StopRequest()) as watchdog:
        watchdog.enter("step 1")
        monkeypatch.setattr(os, "getppid", lambda: -1)
        assert wait_for(watchdog.stop.reason, timeout=60) == Stop.INTERRUPTED


def test_the_deadline_leaves_time_for_the_save(monkeypatch):
    monkeypatch.setenv("MEGADIFF_DEADLINE", str(time.time() + EXIT_S + 100))
    assert StopRequest().reason(seconds_needed=50) == Stop.NO
    assert StopRequest().reason(seconds_needed=150) == Stop.OUT_OF_TIME


def skip_an_hour():
    now = time.time
    time.time = lambda: now() + 3600


class Allocation(Before):
    def install(self):
        os.environ["MEGADIFF_DEADLINE"] = str(time.time() + 3600)
        super().install()


def test_a_run_saves_and_stops_at_the_end_of_its_allocation(run):
    result = run.train(fault=Allocation(f"{LEARNER}.step", 3, skip_an_hour))
    assert (result["state"], run.checkpoints) == ("out_of_time", ["3"])


class Stuck:
    """Rank 1 hangs in step 6. Only that step's time-out is short, so a busy machine passes."""

    def __init__(self, stderr):
        self.stderr = stderr

    def install(self):
        def enter(original, watchdog, phase):
            original(watchdog, phase)
            watchdog._timeout = 1 if phase == "step 6" else 600

        os.dup2(os.open(self.stderr, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        wrap("megadiff.training.watchdog:Watchdog.enter", enter)
        Before(f"{LEARNER}.step", 6, hang, rank=1).install()


def test_a_stuck_rank_ends_the_job_with_its_stack(run, tmp_path):
    with pytest.raises(AssertionError):
        run.train(ranks=2, fault=Stuck(tmp_path / "stderr"))
    said = (tmp_path / "stderr").read_text()
    assert re.search(r"rank 1 made no progress in step 6.*in hang", said, re.DOTALL)
