"""`python -m stateops`."""

import sys

from stateops._cli.command import main

if __name__ == "__main__":
    sys.exit(main())
