import shutil
import subprocess
import time

import pytest
import yaml

from tests.cluster.nodes import REPO, SLURM_PROGRAMS, environment, two_node_slurm, wait_for
from tests.training.runs import Run, make_data

needs_slurm = pytest.mark.skipif(
    not all(map(shutil.which, SLURM_PROGRAMS)), reason="needs slurmctld, slurmd and munge"
)


@pytest.fixture(scope="module")
def slurm():
    with two_node_slurm() as cluster:
        yield cluster


class Job:
    """The shipped script, submitted from a folder of the user's own."""

    def __init__(self, slurm, folder, *overrides, flags=(), **variables):
        self.run = Run(folder / "run", make_data(folder))
        self.yaml, self.stall = folder / "my run.yaml", folder / "stall"
        self.yaml.write_text(yaml.safe_dump(self.run.config().model_dump(mode="json")))
        self.stall.touch()
        env = environment(folder) | {"CONFIG": str(self.yaml), "NPROC_PER_NODE": "1"} | variables
        command = ["sbatch", "--parsable", "--nodes=2", *flags, REPO / "slurm/pretrain_380m.sh"]
        self.id = slurm(*command, *overrides, env=env, cwd=folder)
        self._output = folder / f"slurm-{self.id}.out"

    def output(self):
        return self._output.read_text() if self._output.exists() else ""

    def wait_for(self, text):
        wait_for(lambda: text in self.output(), self.output)


@needs_slurm
@pytest.mark.slurm
def test_a_preempted_job_is_requeued_and_ends_like_an_unbroken_run(slurm, tmp_path):
    job = Job(slurm, tmp_path, "train.steps=30")
    job.wait_for("step 8/30")  # There it waits for the stalled save of step 4.
    job.yaml.write_text("model: {d_model: 64}")
    slurm("sbatch", "--partition=high", "--nodes=2", "--wrap=true", cwd=tmp_path)
    job.wait_for("stopping at the next safe point")
    time.sleep(3)  # Slurm has signalled srun as well, which must not cut the save short.
    job.stall.unlink()

    assert slurm.end_of(job.id, job.output) == "COMPLETED", job.output()
    assert slurm.job(job.id, "RestartCnt") == "1"
    for text in ("start 1", "Interrupted at step", "start 2", "Resuming", "Finished at step 30"):
        assert text in job.output()
    unbroken = Run(tmp_path / "unbroken", tmp_path / "data", "train.steps=30")
    unbroken.train(ranks=2)
    assert (job.run.curve, job.run.state) == (unbroken.curve, unbroken.state)


@needs_slurm
@pytest.mark.slurm
def test_a_node_count_that_does_not_suit_the_batch_is_refused_at_once(slurm, tmp_path):
    job = Job(slurm, tmp_path, "train.global_batch_size=3")
    assert slurm.end_of(job.id, job.output) == "FAILED"
    assert "Node counts that work: 1, 3" in job.output() and not job.run.dir.exists()
    assert slurm.job(job.id, "RestartCnt") == "0"


@needs_slurm
@pytest.mark.slurm
def test_a_job_that_keeps_failing_stops(slurm, tmp_path):
    job = Job(slurm, tmp_path, PYTHON="false", MAX_FAILURES="2")
    assert slurm.end_of(job.id, job.output) == "FAILED"
    assert "giving up" in job.output() and slurm.job(job.id, "RestartCnt") == "1"


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_shell_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", *REPO.glob("slurm/*.sh")], check=True)
