"""The command line: `main` reads the arguments, and `commands` and `doctor` act on them."""
