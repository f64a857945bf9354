"""The sections that keep a run alive and observed."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megadiff.config.section import Section


class RunConfig(Section):
    dir: str = "runs/default"
    seed: NonNegativeInt = 0
    fork_from: str | None = None
    allow_changes: bool = False


class CheckpointConfig(Section):
    every: PositiveInt = 1000
    minutes: PositiveFloat = 30.0
    keep: PositiveInt = 3
    milestones: NonNegativeInt = 10


class GuardConfig(Section):
    nonfinite_steps: PositiveInt = 5
    spike_steps: PositiveInt = 20
    spike_nats: PositiveFloat = 0.5
    max_rollbacks: NonNegativeInt = 3
    timeout_s: PositiveFloat = 1800.0


class LogConfig(Section):
    every: PositiveInt = 10
    attention_stats: bool = False
    mlflow: bool = True
    sample_minutes: NonNegativeFloat = 60.0  # 0: never
    sample_prompt: str = "The"
    profile_step: PositiveInt | None = None


class EvalConfig(Section):
    every: NonNegativeInt = 1000  # 0: never
    sequences: PositiveInt = 64
