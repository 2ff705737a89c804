"""`python -m torch_unimem`."""

import sys

from torch_unimem.cli import main

if __name__ == "__main__":
    sys.exit(main())
