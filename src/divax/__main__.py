"""`python -m divax`."""

import sys

from divax.cli import main

if __name__ == "__main__":
    sys.exit(main())
