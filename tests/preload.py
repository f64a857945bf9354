"""What the fork server of tests/ranks.py imports. Its ranks run on the CPU on any machine."""

import gc
import os
from importlib import import_module

os.environ["CUDA_VISIBLE_DEVICES"] = ""
for module in (
    "pytest",
    "megadiff.training.learner",
    "megadiff.training.loop",
    "megadiff.training.run",
):
    import_module(module)
gc.freeze()
