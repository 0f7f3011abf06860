"""`mlpcm train`, from a checkout. See `--help`."""

import sys

from mlpcm_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
