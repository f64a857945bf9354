"""Small models on disk, with the byte tokenizer."""

import json

import torch

from megadiff.checkpoint.writer import write_weights
from megadiff.cli.main import main
from megadiff.data.tokenizer import Tokenizer
from tests.models import busy_network, small_config

TOKENIZER = Tokenizer.load("bytes")
AUTOREGRESSIVE = "train.objective=autoregressive"
TEXT = "It was the best of times, it was the worst of times. Ça va? 你好。\n" * 6


def byte_network(options=""):
    architecture = small_config(options).architecture(TOKENIZER.vocab_size, TOKENIZER.eot_id)
    return busy_network(architecture, torch.float32).requires_grad_(False)


def save_checkpoint(path, options="", weights=None, **more):
    network, config = byte_network(options), small_config(options).model_dump(mode="json")
    state = weights or network.state_dict()
    return write_weights(path, state, network.architecture, TOKENIZER, config=config, **more)


def command(capfd, *words):
    """What a command prints with --json."""
    capfd.readouterr()
    main([*map(str, words), "--json"])
    return json.loads(capfd.readouterr().out)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
