"""The checkpoint file, what it holds, and how older versions are brought up to date."""
