"""torchtitan's own trainer on an autoregressive Llama of the same shape, compiled, with no data."""

import dataclasses
import os
from itertools import count

import torch

from megadiff.config.layout import VOCAB_MULTIPLE


def job(config):
    """Register the model with torchtitan, and return its job config."""
    from torchtitan.config import ConfigManager
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec

    model, train = config.model, config.train
    shape = llama3.TransformerModelArgs(
        dim=model.d_model,
        n_layers=model.n_layers,
        n_heads=model.n_heads,
        n_kv_heads=model.n_kv_heads,
        vocab_size=model.vocab_size + -model.vocab_size % VOCAB_MULTIPLE,
        multiple_of=model.ffn_dim,  # It rounds 8/3 of the width up to this.
    )
    changes = {
        "model_args": {"same": shape},
        "build_tokenizer_fn": None,
        "build_dataloader_fn": None,
    }
    register_train_spec("llama", dataclasses.replace(llama3.get_train_spec(), **changes))
    options = (
        f"--model.name llama --model.flavor same --training.seq_len {model.seq_len} "
        f"--training.local_batch_size {train.micro_batch_size} "
        f"--training.global_batch_size {train.global_batch_size} "
        "--compile.enable --activation_checkpoint.mode none"
    )
    return ConfigManager().parse_args([*options.split(), "--job.dump_folder", config.run.dir])


def trainer(config):
    """A function that takes one optimizer step."""
    from torchtitan.train import Trainer

    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    os.environ.update(alone, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    titan = Trainer(job(config))
    shape = config.train.micro_batch_size, config.model.seq_len
    batches = titan.batch_generator(
        ({"input": inputs}, labels)
        for inputs, labels in (torch.randint(config.model.vocab_size, (2, *shape)) for _ in count())
    )

    def step():
        titan.step += 1
        titan.train_step(batches)

    return step
