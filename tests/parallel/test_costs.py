"""What each rank holds and sends, measured on real ranks."""

import pytest

from benchmarks.layout_costs import measure
from tests.models import SMALL
from tests.ranks import run_ranks

MODEL = f"{SMALL} model.vocab_size=256 model.d_model=64 train.micro_batch_size=1"
LAYOUTS = {
    "ZeRO-1": "parallel.zero_stage=1",
    "ZeRO-2": "parallel.zero_stage=2",
    "ZeRO-3": "parallel.zero_stage=3",
    "TP": "parallel.tensor=2",
    "SP": "parallel.tensor=2 parallel.sequence=true",
    "gather": "parallel.context=2",
    "ring": "parallel.context=2 parallel.context_mode=ring",
    "two streams": "parallel.context=2 diffusion.context=clean",
}


@pytest.fixture(scope="module")
def costs():
    split = {name: run_ranks(measure, 2, f"{MODEL} {keys}")[0] for name, keys in LAYOUTS.items()}
    return split | {"alone": run_ranks(measure, 1, MODEL)[0]}


@pytest.mark.parametrize("layout", ["ZeRO-1", "ZeRO-2", "ZeRO-3", "gather"])
def test_optimizer_state_is_divided_over_data_and_context_ranks(costs, layout):
    assert costs[layout]["optimizer"] == pytest.approx(costs["alone"]["optimizer"] / 2, rel=0.01)


@pytest.mark.parametrize("layout", ["gather", "ring", "SP"])
def test_saved_activations_are_divided(costs, layout):
    half = costs["alone"]["activations"] / 2
    assert costs[layout]["activations"] == pytest.approx(half, rel=0.15 if layout == "SP" else 0.01)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_traffic_follows_the_formula(costs, layout):
    assert costs[layout]["sent"] == pytest.approx(costs[layout]["sent_formula"], rel=0.05)
