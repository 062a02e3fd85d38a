"""The viewer. `play` steps a `player` and shows it on a `page`, which needs the `play` extra.

The page is a `scene` beside a `panel`, which holds the reward's `plot`. `server` decides who is
served, and adds `page.js` and `page.css` to viser's client.
"""
