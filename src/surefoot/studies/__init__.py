"""Many runs at once: `seeds`, their `judging` and `comparison`, and `tuning` over a `space`."""
