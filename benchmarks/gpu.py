"""All that needs a GPU, within a time limit: the `gpu` tests, then every table.

    python -m benchmarks.gpu [MINUTES]

A part that fails or runs out of time is named, and the rest still run. Compiled kernels are
cached, so a second call gets further than the first.
"""

import os
import signal
import subprocess
import sys
import time

import torch

TESTS = "pytest -q -m gpu -n 8 tests/kernels/test_on_gpu.py tests/training/test_on_gpu.py"
# Each part, and the most it may take of the whole time. The training table gets what is left.
PARTS = {TESTS: 0.3, "benchmarks.attention_backends": 0.08, "benchmarks.head": 0.06}


def run(part, seconds):
    print(f"\n$ python -m {part}", flush=True)
    with subprocess.Popen([sys.executable, "-m", *part.split()], process_group=0) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main(minutes=10):
    if not torch.cuda.is_available():
        sys.exit("No CUDA device. On a CPU, run `python -m benchmarks.training`.")
    whole = 60 * float(minutes)
    deadline = time.monotonic() + whole - 10
    failed = [part for part, share in PARTS.items() if not run(part, share * whole)]
    left = deadline - time.monotonic()
    if not run(table := f"benchmarks.training --minutes {(left - 15) / 60:.2f}", left):
        failed.append(table)
    sys.exit(f"Failed or out of time: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
