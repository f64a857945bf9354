import io
import sys

import pytest
import tokenizers
import torch

import megadiff
from megadiff.cli.main import main
from megadiff.data.tokenizer import Tokenizer
from megadiff.diffusion.plain_forward import plain_logits
from megadiff.errors import UserError
from megadiff.inference.model import MASKED, LanguageModel
from megadiff.inference.scoring import Scorer
from tests.inference.saved import AUTOREGRESSIVE, TOKENIZER, byte_network, command, save_checkpoint
from tests.markov import ExactDenoiser, MarkovSource


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model") / "checkpoint")


@pytest.mark.parametrize("options", ["", "diffusion.noise=mask", AUTOREGRESSIVE])
def test_a_stream_adds_up_to_what_generate_returns(options):
    model = LanguageModel(byte_network(options), TOKENIZER)
    steps = {} if options == AUTOREGRESSIVE else {"steps": 3}
    for seed in range(4):  # Random bytes: many characters span two canvases.
        updates = list(model.stream("你好", 23, seed=seed, **steps))
        assert "".join(text for text, _ in updates) == model.generate(
            "你好", 23, seed=seed, **steps
        )
    assert any(MASKED in draft for _, draft in updates) == ("mask" in options)
    assert any(draft for _, draft in updates) == bool(steps)


def test_generate_takes_one_prompt_or_a_list_and_follows_torchs_seed(checkpoint):
    model = megadiff.load(checkpoint)
    alone = model.generate("b", 6, seed=1, steps=2)
    assert model.generate(["a much longer one", "b", ""], 6, seed=1, steps=2)[1] == alone
    assert model.generate([]) == []
    torch.manual_seed(0)
    first, second = model.generate(steps=2), model.generate(steps=2)
    torch.manual_seed(0)
    assert model.generate(steps=2) == first != second


def test_a_continuation_keeps_its_leading_space():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "</s>": 2}))
    backend.decoder = tokenizers.decoders.Metaspace()
    model = LanguageModel(byte_network(), Tokenizer(backend, "</s>"))
    assert (model.spell([0], [1]), model.spell([], [1])) == (" b", "b")


def test_an_autoregressive_score_is_exact_and_a_long_text_goes_in_windows():
    model = LanguageModel(byte_network(AUTOREGRESSIVE), TOKENIZER)
    ids = torch.tensor([TOKENIZER.encode("abcdefgh")])
    log_p = plain_logits(model.network, ids)[0, 2:-1].log_softmax(-1)
    expected = -float(log_p.gather(1, ids[:, 3:].T).sum())
    assert model.score("defgh", prompt="abc") == (pytest.approx(expected), 0, 5)
    parts = model.score("x" * 29, "abc").nll + model.score("y" * 32).nll + model.score("z").nll
    assert model.score("x" * 29 + "y" * 32 + "z", "abc").nll == pytest.approx(parts)
    assert model.score("", "abc") == (0, 0, 0)
    with pytest.raises(UserError, match="limit of 32"):
        model.score("a", "x" * 32)


@pytest.mark.parametrize("noise", ["uniform", "mask"])
def test_answers_shorter_than_a_canvas_score_their_true_likelihood(noise):
    source = MarkovSource(16, successors=4)
    rows = source.sample(96, 13).tolist()
    pairs = [(ids[: i % 9], ids[i % 9 : i % 9 + 1 + i % 5]) for i, ids in enumerate(rows)]
    scores = Scorer(ExactDenoiser(source, 8, 16, noise=noise)).likelihoods(pairs)
    truth = torch.tensor([source.nll(answer, prompt) for prompt, answer in pairs])
    found, stderr, _ = torch.tensor(scores).T
    assert float(found.sum()) == pytest.approx(float(truth.sum()), rel=0.05)
    assert ((found - truth).abs() < 3 * stderr).float().mean() > 0.9


def test_a_score_does_not_depend_on_the_other_texts():
    scorer, pairs = Scorer(byte_network()), [([1], [2, 3]), ([4] * 9, [5] * 14), ([], [6])]
    for together, pair in zip(scorer.likelihoods(pairs, repeats=4), pairs, strict=True):
        assert together == pytest.approx(scorer.likelihoods([pair], repeats=4)[0], rel=1e-4)


def test_the_command_prints_the_continuations(checkpoint, capfd):
    words = "generate", checkpoint, "--prompt", "[b]é", "--max-new-tokens", 7, "--num-samples", 2
    result = command(capfd, *words, "--sampler", "commit", "--int8-cache")
    options = {"seed": result["seed"], "sampler": "commit", "int8_cache": True}
    assert result["samples"] == megadiff.load(checkpoint).generate(["[b]é"] * 2, 7, **options)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--max-new-tokens", "33"], "limit of 32 tokens"),
        (["--temperature", "-1"], "temperature must be"),
        (["--device", "cuda:99"], "no device cuda:99"),
    ],
)
def test_a_mistake_gets_one_message(words, message, checkpoint):
    with pytest.raises(SystemExit, match=message):
        main(["generate", str(checkpoint), *words])


def test_a_terminal_shows_the_canvas_and_gets_no_control_characters(checkpoint, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    main(["generate", str(checkpoint), "--prompt", "[bold]\a", "--seed", "0", "--ignore-eot"])
    live, _, last = terminal.getvalue().rpartition("\x1b[2K")
    assert "[bold]\ufffd" in live
    assert last.startswith("[bold]\ufffd")
    assert "\a" not in terminal.getvalue()
