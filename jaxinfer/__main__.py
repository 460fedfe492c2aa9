"""`python -m jaxinfer` is `jaxinfer`."""

import sys

from jaxinfer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
