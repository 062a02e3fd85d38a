"""The viewer. `play` steps a `player` and shows it on a `page`, which needs the `play` extra."""
