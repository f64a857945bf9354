"""Wall time to the held-out bound that the default recipe reaches at its best learning rate.

python -m benchmarks.recipes DATA [--tokens N] [--workers N]

Each trial is a whole run on one core, with a schedule of its own length. A candidate starts with
half of the default's tokens, and halves them until it misses the target; its time is then
interpolated, in log time, between its last hit and its first miss.
"""

import argparse
import contextlib
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import NamedTuple

from benchmarks.timing import print_table
from megadiff.checkpoint.reader import Checkpoint
from megadiff.config.loading import load_config
from megadiff.training.run import train
from tests.ranks import run_ranks

SEEDS, RATES = (0, 1), (7.5e-4, 1.5e-3, 3e-3, 6e-3)
QUIET = "log.mlflow=false eval.every=1000000 eval.sequences=512 checkpoint.milestones=0"
# A preset and overrides. Those from `tiny` run at the default's best rate.
CANDIDATES = [
    "tiny_fast",
    "tiny_fast diffusion.noise=uniform",
    "tiny optimizer.name=muon model.qk_norm=true",
    "tiny diffusion.noise=mask diffusion.schedule=linear",
    "tiny diffusion.context=clean",
    "tiny diffusion.self_cond_site=input",
]


class Trial(NamedTuple):
    bound: float
    seconds: float


def run_trial(recipe, data, tokens, seed):
    preset, *overrides = f"{recipe} {QUIET} run.seed={seed}".split()
    sized = load_config(preset, overrides)
    steps = int(tokens) // (sized.train.global_batch_size * sized.model.seq_len)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        overrides += [f"data.path={data}", f"run.dir={folder}", f"train.steps={steps}"]
        with contextlib.redirect_stdout(io.StringIO()):
            bound = train(load_config(preset, overrides))["validation"]["nll_bound"]
        return Trial(bound, Checkpoint.open(folder).progress["seconds"])


def trial(*arguments):
    (found,) = run_ranks(run_trial, 1, *arguments, timeout=86_400)
    print(*arguments, f"-> {found.bound:.3f} in {found.seconds:.0f} s", flush=True)
    return found


def race(recipe, data, tokens, seed, target):
    """A cell of the table."""
    hit, last = None, trial(recipe, data, tokens := tokens / 2, seed)
    while last.bound <= target.bound:
        hit, last = last, trial(recipe, data, tokens := tokens / 2, seed)
    if hit is None:
        return f"{last.bound:.3f} after {last.seconds:.0f} s"
    share = (last.bound - target.bound) / (last.bound - hit.bound)
    seconds = last.seconds * (hit.seconds / last.seconds) ** share
    return f"{seconds:.0f} s, {target.seconds / seconds:.1f}× sooner"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--tokens", type=int, default=800 * 2048, help="of the default recipe")
    parser.add_argument("--workers", type=int, default=2, help="trials at once, a core each")
    args = parser.parse_args()

    def default(rate, seed):
        return pool.submit(trial, f"tiny optimizer.lr={rate}", args.data, args.tokens, seed)

    with ThreadPoolExecutor(args.workers) as pool:
        tuning = {rate: [default(rate, seed) for seed in SEEDS] for rate in RATES}
        trials = {rate: [job.result() for job in jobs] for rate, jobs in tuning.items()}
        best = min(RATES, key=lambda rate: sum(found.bound for found in trials[rate]))
        races = {
            name: [
                pool.submit(race, recipe, args.data, args.tokens, seed, target)
                for seed, target in zip(SEEDS, trials[best], strict=True)
            ]
            for name in CANDIDATES
            for recipe in [name + f" optimizer.lr={best}" * name.startswith("tiny ")]
        }
        rows = [
            [
                f"tiny optimizer.lr={rate}",
                *(f"{x.bound:.3f} after {x.seconds:.0f} s" for x in found),
            ]
            for rate, found in trials.items()
        ]
        rows += [[name, *(job.result() for job in jobs)] for name, jobs in races.items()]
    print_table(["Recipe", *(f"Seed {seed}" for seed in SEEDS)], rows)


if __name__ == "__main__":
    import_module("benchmarks.recipes").main()  # Ranks find `run_trial` by its module's name.
