import contextlib
import subprocess
import sys
import time

import psutil

from megadiff.checkpoint.manifest import list_checkpoints
from megadiff.checkpoint.reader import Checkpoint
from tests.cluster.nodes import REPO, environment, free_ports, wait_for
from tests.training.runs import Run, make_data

TORCHRUN_PATIENCE_S = 30


@contextlib.contextmanager
def two_agents(run, folder):
    command = [sys.executable, REPO / "launch/multinode.py", "--nodes=2", "--per-node=1"]
    command += [f"--master=127.0.0.1:{free_ports(1)[0]}", "tiny", *run.settings]
    with (folder / "output").open("a") as out:
        agents = [
            psutil.Popen(
                [*command, f"--node-rank={node}"],
                env=environment(folder),
                stdout=out,
                stderr=subprocess.STDOUT,
            )
            for node in range(2)
        ]
    try:
        yield agents
    finally:
        for agent in agents:
            if agent.poll() is None:
                for process in [*agent.children(), agent]:
                    process.kill()


def test_two_nodes_outlive_a_killed_rank_and_finish_a_very_slow_last_save(tmp_path):
    run = Run(tmp_path / "run", make_data(tmp_path), "train.steps=100000")
    output = (tmp_path / "output").read_text
    with two_agents(run, tmp_path) as agents:
        wait_for(lambda: list_checkpoints(run.dir), output)
        agents[1].children()[0].kill()
        wait_for(lambda: "Resuming" in output(), output)
        (tmp_path / "stall").touch()
        wait_for(lambda: any(run.dir.glob("checkpoints/.step-*.partial")), output)
        agents[0].terminate()
        time.sleep(TORCHRUN_PATIENCE_S + 2)
        (tmp_path / "stall").unlink()
        assert [agent.wait(200) for agent in agents] == [0, 0], output()

    step = Checkpoint.open(run.dir).step
    assert f"Interrupted at step {step:,}" in output()
    unbroken = Run(tmp_path / "unbroken", tmp_path / "data", "train.steps=100000")
    unbroken.train(f"train.stop_after={step}", ranks=2)
    assert (run.curve, run.state) == (unbroken.curve, unbroken.state)
