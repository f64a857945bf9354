"""Check versions and back ends and, under torchrun, bandwidth and slow ranks."""

import argparse
import os
from typing import Any

from megadiff.cli.common import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> Result | None:
    from megadiff.training.doctor import examine

    findings = examine(int(os.environ.get("WORLD_SIZE", 1)))
    return Result(findings, _text(findings)) if os.environ.get("RANK", "0") == "0" else None


def _text(findings: dict[str, Any]) -> str:
    rows = list(findings["versions"].items())
    rows += [
        (f"attention {name}", state) for name, state in findings["ranks"][0]["attention"].items()
    ]
    rows.append(("collectives", findings["collectives"]))
    rows += [(name, f"{rate:,.2f} GB/s") for name, rate in findings["bus_gb_per_s"].items()]
    rows += [
        (
            f"rank {rank}",
            f"{member['host']}, {member['device']}, {member['memory_bytes'] / 2**30:,.0f} GiB, "
            f"{member['tflops']:,.3g} TFLOP/s",
        )
        for rank, member in enumerate(findings["ranks"])
    ]
    verdict = [f"Problem: {problem}" for problem in findings["problems"]] or ["No problems found."]
    return "\n".join([*(f"{name:<22}{value}" for name, value in rows), *verdict])
