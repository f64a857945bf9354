import json

import pytest

from megadiff.cli.main import main


@pytest.fixture
def plan(capfd):
    def run(arguments):
        main(["plan", *arguments.split(), "--json"])
        return json.loads(capfd.readouterr().out)

    return run


def test_the_380m_preset(plan):
    found = plan("pretrain_380m")
    assert found["parameters"] == 343_282_688
    assert [round(x / 1e9, 2) for x in found["flops_by_part"].values()] == [1.74, 0.64, 0.31, 0.10]
    assert round(found["flops_per_token"] / 1e9, 2) == 2.79


def test_a_window_makes_attentions_cost_independent_of_the_length(plan):
    short, long = (
        plan(f"pretrain_380m model.sliding_window=256 model.seq_len={length}")["flops_by_part"]
        for length in (8192, 65536)
    )
    assert long["attention"] == pytest.approx(short["attention"], rel=0.02)


def test_the_layouts_on_offer_fit_and_come_fastest_first(plan):
    cluster = "pretrain_7b --world-size 16 --gpu A100 --gpu-memory 40"
    offers = plan(cluster)["layouts"]
    assert len(offers) > 1
    assert [offer["hours"] for offer in offers] == sorted(offer["hours"] for offer in offers)
    for offer in offers:
        chosen = plan(f"{cluster} {offer['overrides']}")
        assert chosen["fits"]
        assert chosen["hours"] == offer["hours"]
