import math

import pytest
import torch
import torch.distributed as dist

import megadiff
from megadiff.cli.main import main
from megadiff.data.prepare import prepare
from megadiff.errors import UserError
from megadiff.inference import scoring
from megadiff.inference.evaluation import evaluate
from megadiff.inference.export import export
from megadiff.inference.judge import Judge, token_entropy
from megadiff.inference.model import LanguageModel
from tests.inference.saved import (
    AUTOREGRESSIVE,
    TEXT,
    TOKENIZER,
    byte_network,
    command,
    save_checkpoint,
)
from tests.ranks import run_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    lines = (f'{{"text": "Document {number} is short."}}\n' for number in range(60))
    (folder / "documents.jsonl").write_text("".join(lines))
    prepare([folder / "documents.jsonl"], folder / "data", tokenizer="bytes", val_fraction=0.5)
    save_checkpoint(folder / "checkpoint")
    return folder


def test_a_text_files_figures_agree(folder, capfd):
    scores = command(capfd, "eval", folder / "checkpoint", "--data", folder / "text.txt")
    size = len(TEXT.encode())
    assert (scores["bytes"], scores["tokens"], scores["steps"]) == (size, size + 1, 128)
    assert scores["perplexity_bound"] == pytest.approx(math.exp(scores["nll_bound"]))
    bits = scores["nll_bound"] * (size + 1) / math.log(2)
    assert scores["bits_per_byte"] == pytest.approx(bits / size)
    assert len(scores["loss_by_noise_level"]) == 8
    main(["eval", str(folder / "checkpoint"), "--data", str(folder / "text.txt")])
    assert f"{scores['nll_bound']:.4f} ± " in capfd.readouterr().out


def test_an_autoregressive_model_is_scored_exactly(folder):
    model = LanguageModel(byte_network(AUTOREGRESSIVE), TOKENIZER)
    scores, ids = evaluate(model, folder / "text.txt"), [*TOKENIZER.encode(TEXT), 256]
    assert scores["exact"]
    [whole] = model.scorer.likelihoods([([], ids)])
    assert scores["nll_bound"] == pytest.approx(whole.nll / len(ids))


def test_the_standard_error_covers_the_spread_over_seeds_even_for_one_sequence(folder):
    model = LanguageModel(byte_network("diffusion.noise=mask"), TOKENIZER)
    runs = [evaluate(model, folder / "data", sequences=1, seed=seed) for seed in range(8)]
    spread = torch.tensor([run["nll_bound"] for run in runs]).std()
    assert 0.4 < spread / runs[0]["nll_bound_stderr"] < 2
    assert {run["data_hash"] for run in runs} == {runs[0]["data_hash"]}
    assert evaluate(model, folder / "data", sequences=2)["data_hash"] != runs[0]["data_hash"]


def evaluate_on_ranks(folder):
    scoring._BATCH_TOKENS["cpu"] = 5 * 32
    model = megadiff.load(folder / "checkpoint")
    return [evaluate(model, folder / "data", group=group) for group in (dist.group.WORLD, None)]


def test_neither_ranks_nor_batches_change_the_result(folder):
    results = [result for rank in run_ranks(evaluate_on_ranks, 3, folder) for result in rank]
    assert all(result == results[0] for result in results)
    one_batch = evaluate(megadiff.load(folder / "checkpoint"), folder / "data")
    assert one_batch["nll_bound"] == pytest.approx(results[0]["nll_bound"], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "bpe:270", "val_fraction": 0.5}, "another tokenizer"),
        ({"tokenizer": "bytes", "val_fraction": 0}, "no validation split"),
    ],
)
def test_data_that_cannot_be_scored_is_refused(options, message, folder, tmp_path):
    prepare([folder / "documents.jsonl"], tmp_path / "data", **options)
    with pytest.raises(UserError, match=message):
        evaluate(megadiff.load(folder / "checkpoint"), tmp_path / "data")


def test_a_judge_gives_perplexity_beside_entropy(folder, tmp_path, capfd):
    pytest.importorskip("transformers")
    export(save_checkpoint(tmp_path / "checkpoint", AUTOREGRESSIVE), tmp_path / "judge")
    judge, text = Judge(str(tmp_path / "judge"), torch.device("cpu")), "Two windows " * 4
    exact = megadiff.load(tmp_path / "judge").score(text)
    assert judge.perplexity([text]) == pytest.approx(math.exp(exact.nll / 48), rel=1e-4)
    assert (token_entropy([7] * 4), token_entropy([1, 2, 1, 2])) == (0, math.log(2))

    words = "--data", folder / "data", "--samples", 2, "--judge", tmp_path / "judge", "--steps", 2
    quality = command(capfd, "eval", folder / "checkpoint", *words)["sample_quality"]
    assert quality["held_out"]["entropy"] < quality["entropy"] <= math.log(32)
    assert quality["generative_perplexity"] > 1
    export(folder / "checkpoint", tmp_path / "with-code")
    with pytest.raises(UserError, match="cannot load --judge"):
        Judge(str(tmp_path / "with-code"), torch.device("cpu"))
