"""Distributed pretraining for block-diffusion language models."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megadiff.inference.model import load

__all__ = ["load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """`load` needs torch, which `import megadiff` must not wait for."""
    if name != "load":
        raise AttributeError(f"module 'megadiff' has no attribute {name!r}")
    from megadiff.inference.model import load

    return load
