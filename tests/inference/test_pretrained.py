import pytest
import torch

import megadiff
from megadiff.checkpoint.manifest import checkpoint_path
from megadiff.config.loading import load_config
from megadiff.data.prepare import prepare
from megadiff.diffusion.plain_forward import plain_logits
from megadiff.errors import UserError
from megadiff.inference.export import export
from megadiff.inference.pretrained import open_pretrained
from tests.inference.saved import (
    AUTOREGRESSIVE,
    TEXT,
    TOKENIZER,
    byte_network,
    edit_json,
    save_checkpoint,
)
from tests.ranks import run_ranks

transformers = pytest.importorskip("transformers")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 16, "rope_theta": 100.0}


def save_stock(folder, kind="llama", **options):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = transformers.AutoConfig.for_model(kind, vocab_size=260, **shape, **heads, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="40KB")
    TOKENIZER.save(folder)
    return model


def assert_same_model(ours, stock, text):
    ids = torch.tensor([[ours.tokenizer.eot_id, *ours.tokenizer.encode(text)]])
    with torch.no_grad():
        expected = stock(ids, labels=ids)
    logits = plain_logits(ours.network, ids[:, 1:])
    torch.testing.assert_close(logits, expected.logits[:, 1:], rtol=0, atol=1e-4)
    score = ours.score(text)
    assert score.nll / score.tokens == pytest.approx(float(expected.loss), abs=1e-4)


def train_on_one_rank(overrides):
    from megadiff.training.run import train

    return train(load_config("tiny", overrides))["checkpoint"]


def through_init_from(name, folder):
    (folder / "text.txt").write_text(TEXT * 4)
    prepare([folder / "text.txt"], folder / "data", tokenizer=name, val_fraction=0)
    overrides = f"train.steps=0 {AUTOREGRESSIVE} precision.dtype=fp32 log.mlflow=false".split()
    paths = [f"train.init_from={name}", f"data.path={folder}/data", f"run.dir={folder}/run"]
    run_ranks(train_on_one_rank, 1, overrides + paths)
    return megadiff.load(folder / "run")


@pytest.mark.hub
def test_smollm2_gives_the_logits_and_likelihood_of_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_same_model(through_init_from(name, tmp_path), stock, TEXT[:120])


def test_a_llama_gives_the_logits_and_likelihood_of_transformers(tmp_path):
    stock = save_stock(tmp_path / "llama", tie_word_embeddings=True)
    assert_same_model(through_init_from(str(tmp_path / "llama"), tmp_path), stock, TEXT[:100])


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"rope_parameters": LLAMA3}), ("mistral", {"sliding_window": None}), ("qwen3", {})],
)
def test_the_family_is_read_rightly(kind, options, tmp_path):
    stock = save_stock(tmp_path, kind, **options)
    assert_same_model(megadiff.load(tmp_path), stock, TEXT[:100])


def test_a_tied_table_may_be_stored_twice_if_the_copies_agree(tmp_path):
    stock = save_stock(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=True))
    with pytest.raises(UserError, match="extra tensor, lm_head"):
        open_pretrained(str(tmp_path))
    stock.lm_head.weight.copy_(stock.model.embed_tokens.weight)
    stock.save_pretrained(tmp_path, max_shard_size="40KB")
    edit_json(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert "unembedding.weight" not in open_pretrained(str(tmp_path)).names


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "gpt2"}, "model_type is gpt2"),
        ({"model_type": "mistral", "sliding_window": 16}, "window slides"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "not SiLU"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "scaling is dynamic"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 8}}, "high_freq_factor=8"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_reason(change, reason, tmp_path):
    save_stock(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(change))
    with pytest.raises(UserError, match=reason):
        open_pretrained(str(tmp_path))


def test_a_run_folder_a_checkpoint_and_an_export_give_the_same_weights(tmp_path):
    weights = byte_network().state_dict()
    checkpoint = save_checkpoint(checkpoint_path(tmp_path / "run", 3), step=3)
    export(checkpoint, tmp_path / "export")
    for path in (tmp_path / "run", checkpoint, tmp_path / "export"):
        source = open_pretrained(str(path))
        assert (source.vocab_size, source.tokenizer.fingerprint) == (257, TOKENIZER.fingerprint)
        found = {name: source.read(name) for name in source.names}
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
    with pytest.raises(UserError, match="no folder"):
        open_pretrained(str(tmp_path / "absent"))


def test_a_config_takes_the_shape_and_keeps_its_length_scaling_and_window(tmp_path):
    trained = "model.rope_theta=100 model.tie_embeddings=false model.time_conditioning=adaln"
    source = open_pretrained(
        str(save_checkpoint(tmp_path / "a", f"{trained} model.sliding_window=8"))
    )
    plain = source.adopt(load_config("tiny")).model
    assert vars(plain) == vars(source.architecture.model) | {"seq_len": 128, "vocab_size": 257}
    longer = ["model.rope_scaling=yarn", "model.rope_factor=2", "model.sliding_window=64"]
    config = source.adopt(load_config("tiny", longer))
    assert (config.model.rope_original_len, config.model.sliding_window) == (32, 64)
    assert source.adopt(config) == config


@pytest.mark.parametrize(
    "asked",
    ["model.time_conditioning=adaln", "model.attention=mla", "diffusion.self_cond_site=input"],
)
def test_an_option_that_the_weights_were_not_trained_with_is_refused(asked, tmp_path):
    source = open_pretrained(str(save_checkpoint(tmp_path / "checkpoint")))
    with pytest.raises(UserError, match=f"{asked} cannot start from"):
        source.adopt(load_config("tiny", [asked]))
