"""Runs a function on real gloo ranks, forked from a server that has paid for the imports once."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

# A fork of pytest itself would inherit OpenMP's and autograd's dead threads.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preload"])


def run_ranks(function, world_size, *args, timeout=600):
    """Each rank's result of `function(*args)`, which must stand at the top of its module."""
    with tempfile.TemporaryDirectory() as folder:
        job = (function.__module__, function.__name__, pickle.dumps(args))
        ranks = [
            FORKS.Process(target=_rank, args=(job, rank, world_size, folder))
            for rank in range(world_size)
        ]
        for rank in ranks:
            rank.start()
        try:
            _wait(ranks, time.monotonic() + timeout)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        errors = [path.read_text() for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, errors[0]
        assert [rank.exitcode for rank in ranks] == [0] * world_size
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _wait(ranks, deadline):
    while any(rank.is_alive() for rank in ranks) and not any(rank.exitcode for rank in ranks):
        assert time.monotonic() < deadline, "the ranks hung"
        time.sleep(0.02)


def _rank(job, rank, world_size, folder):
    import torch
    import torch.distributed as dist

    module, name, args = job
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, timedelta(minutes=10), world_size, rank)
        result = getattr(import_module(module), name)(*pickle.loads(args))
        Path(folder, str(rank)).write_bytes(pickle.dumps(result))
        dist.barrier()
    except BaseException:
        Path(folder, f"{time.time_ns()}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
