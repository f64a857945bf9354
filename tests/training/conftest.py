import functools
import shutil

import pytest

from tests.training.runs import Run, make_data


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def run(tmp_path, data):
    return Run(tmp_path / "run", data)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, data):
    """The finished run on so many ranks. Tests only read it."""

    @functools.cache
    def finished(ranks=1):
        reference = Run(tmp_path_factory.mktemp("unbroken"), data)
        reference.train(ranks=ranks)
        return reference

    return finished


@pytest.fixture
def halfway(run, unbroken):
    """A run as a crash would leave it just before its last save: steps 4 and 8 are saved."""
    shutil.copytree(unbroken().dir, run.dir)
    shutil.rmtree(run.dir / "checkpoints" / "step-00000012")
    return run
