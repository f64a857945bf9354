"""Keyed noise, objectives, the likelihood bound and samplers."""
