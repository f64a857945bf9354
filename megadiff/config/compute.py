"""The sections that decide how a step is computed: precision, kernels and the layout."""

from typing import Literal

from pydantic import Field, PositiveInt

from megadiff.config.section import Section


class PrecisionConfig(Section):
    dtype: Literal["bf16", "fp32"] = "bf16"
    fp8: Literal["none", "transformer_engine", "torchao"] = "none"


class KernelsConfig(Section):
    attention: Literal["auto", "flex", "cpu_tiles"] = "auto"


class ParallelConfig(Section):
    tensor: PositiveInt = 1
    sequence: bool = False
    context: PositiveInt = 1
    context_mode: Literal["all_gather", "ring"] = "all_gather"
    zero_stage: int = Field(1, ge=1, le=3)
