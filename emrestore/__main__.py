"""`python -m emrestore`."""

import sys

from emrestore.cli import main

sys.exit(main())
