"""`python -m dustgen`."""

import sys

from dustgen.cli import main

if __name__ == "__main__":
    sys.exit(main())
