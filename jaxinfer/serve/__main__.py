"""`python -m jaxinfer.serve` is `jaxinfer serve`."""

import sys

from jaxinfer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
