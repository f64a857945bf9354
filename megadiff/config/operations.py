"""The sections that keep a run alive and observed. None of them changes what is learned."""

from pydantic import NonNegativeInt, PositiveInt

from megadiff.config.section import Section


class RunConfig(Section):
    dir: str = "runs/default"
    seed: NonNegativeInt = 0


class CheckpointConfig(Section):
    every: PositiveInt = 1000
    keep: PositiveInt = 3


class LogConfig(Section):
    every: PositiveInt = 10
    attention_stats: bool = False


class EvalConfig(Section):
    every: NonNegativeInt = 1000  # 0: never
    sequences: PositiveInt = 64
