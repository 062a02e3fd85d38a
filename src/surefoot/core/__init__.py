"""Trees, records, spaces, settings and errors. Nothing here imports PyTorch."""
