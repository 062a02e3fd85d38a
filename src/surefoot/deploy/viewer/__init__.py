"""The viewer. `play` steps a `player` and shows it on a `page`, which needs the `play` extra.

The page is a `scene` beside a `panel`. `server` serves it, with `page.js` and `page.css`.
"""
