"""Many runs at once: `seeds`, their `comparison`, and `tuning` over a `space`."""
