"""A policy live in a browser. Only `page`, `panel`, `scene` and `shapes` need the `play` extra."""
