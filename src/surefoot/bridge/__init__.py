"""The only code that moves data over a border: host and device, PyTorch and JAX."""
