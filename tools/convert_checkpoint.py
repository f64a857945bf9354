"""Convert a checkpoint from any layout to a Hugging Face folder: `megadiff export MODEL OUT`."""

import sys

from megadiff.cli.main import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
