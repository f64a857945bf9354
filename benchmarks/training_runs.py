"""One timed run of a trainer, in a process of its own that writes metrics.jsonl as it goes.

python -m benchmarks.training_runs MODULE CONFIG [key=value ...]   # a baseline's process
"""

import json
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import tokenizers

from megadiff.config.loading import load_config
from megadiff.data.prepare import prepare
from megadiff.data.tokenizer import EOT


def write_corpus(folder, vocab_size, tokens):
    """Shards of Zipf-distributed words, which need no download."""
    words = [*(f"w{index}" for index in range(vocab_size - 1)), EOT]
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, EOT)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "words.json"))
    ids = (vocab_size ** np.random.default_rng(0).random((tokens // 1000, 1000))).astype(int) - 1
    documents = ({"text": " ".join(words[index] for index in row)} for row in ids)
    (folder / "text.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in documents))
    prepare([folder / "text.jsonl"], folder / "shards", tokenizer=str(folder / "words.json"))
    return folder / "shards"


def timed_run(trainer, arguments, steps, deadline):
    """The metrics of a run's first steps. It is then killed, so that it saves no checkpoint."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        module = ["megadiff", "train"] if trainer == "megadiff" else [__spec__.name, trainer]
        command = [sys.executable, "-m", *module, *arguments, f"run.dir={folder}", "log.every=1"]
        metrics, lines = Path(folder, "metrics.jsonl"), []
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                while len(lines) < steps:
                    if time.monotonic() > deadline:
                        raise RuntimeError("out of time")
                    if process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(" ".join(log.read().splitlines()[-2:]).strip())
                    time.sleep(0.2)
                    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            finally:
                process.kill()
    return [json.loads(line) for line in lines[:steps]]


def run_baseline(module, preset, *overrides):
    import torch

    from benchmarks.timing import ON_GPU, seconds

    config = load_config(preset, overrides)
    step = import_module(f"benchmarks.{module}").trainer(config)
    with Path(config.run.dir, "metrics.jsonl").open("w", buffering=1) as metrics:
        while True:
            seconds(step)
            record = {"time": time.time()}
            if ON_GPU:
                record["device_memory_bytes"] = torch.cuda.max_memory_allocated()
            print(json.dumps(record), file=metrics)


if __name__ == "__main__":
    run_baseline(*sys.argv[1:])
