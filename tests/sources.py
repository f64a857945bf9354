"""The source of packages that cannot be imported without a GPU."""

import os
import sys
from pathlib import Path

import pytest


def source_of(package):
    """Its folder, where it is installed or else unpacked under $MEGADIFF_SOURCES."""
    for folder in (*sys.path, os.environ.get("MEGADIFF_SOURCES", "")):
        if Path(folder, package, "__init__.py").is_file():
            return Path(folder, package)
    return pytest.skip(f"no source of {package}; docs/performance.md says how to fetch it")
