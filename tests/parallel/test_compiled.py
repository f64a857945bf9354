from tests.parallel.runs import assert_close, plain_run, sharded_runs
from tests.parallel.test_layouts import CP2, RECOMPUTE, RING, SP, TP2, ZERO


def test_compiled_and_recomputed_blocks_match_plain_training_under_each_kind_of_layout():
    layouts = [f"{TP2} {SP}", f"{CP2} {RING} {ZERO[2]}"]
    for run in sharded_runs(2, [f"train.compile=true {RECOMPUTE} {layout}" for layout in layouts]):
        assert_close(run, plain_run(""), 1e-5)
