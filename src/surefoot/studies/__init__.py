"""Many runs or scores: `seeds`, their `comparison`, `tuning` over a `space`, and `margins`."""
