"""`mlpcm sample`, from a checkout. See `--help`."""

import sys

from mlpcm_jax.cli import main

if __name__ == "__main__":
    main(["sample", *sys.argv[1:]])
