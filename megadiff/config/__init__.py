"""The schema, presets, overrides and layout arithmetic. Nothing here imports torch."""
