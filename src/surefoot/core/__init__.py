"""Trees, records, spaces, settings, errors, files and the machine. None imports PyTorch."""
