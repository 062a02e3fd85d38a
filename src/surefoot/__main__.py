"""`python -m surefoot`, which is also how `torchrun -m surefoot` starts the command line."""

import sys

from surefoot.cli.main import main

sys.exit(main())
