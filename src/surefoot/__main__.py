"""`python -m surefoot`, which is also how `torchrun -m surefoot` starts the command line."""

import os
import sys

if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]  # the current folder, whose `json.py` must not hide Python's

from surefoot.cli.main import main

sys.exit(main())
