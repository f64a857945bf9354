"""What the speed benchmarks share: the device, interleaved timing, peak memory and tables."""

import platform
import re
import statistics
import time
from itertools import accumulate
from pathlib import Path

import torch

from megadiff.kernels.precision import activation_dtype

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = activation_dtype(torch.bfloat16, DEVICE)


def hardware():
    if ON_GPU:
        name = torch.cuda.get_device_name(DEVICE)
    else:
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"


def seconds(function, repeats=1):
    """The mean time of a call, with the device's work included."""
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(functions, rounds=5):
    """Each function's median time. They take turns, after a round that warms them up."""
    repeats = 10 if ON_GPU else 1
    times = [[seconds(f, repeats) for f in functions.values()] for _ in range(1 + rounds)]
    return dict(zip(functions, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def peak_bytes(function):
    """The most that a call holds in tensors at once, beyond what was there before."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def print_table(header, rows):
    print(f"\n{hardware()}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, [*row, *[""] * (len(header) - len(row))])), "|", flush=True)


def working(builders):
    """The functions that build and run once, and a table row for each that does not."""
    functions, failures = {}, []
    for name, build in builders.items():
        try:
            (function := build())()
            functions[name] = function
        except Exception as error:
            failures.append([name, f"did not run: {str(error).strip().splitlines()[0][:160]}"])
    return functions, failures
