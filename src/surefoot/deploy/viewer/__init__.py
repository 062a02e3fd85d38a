"""A policy live in a browser.

`play` hands a `player` to the `server`, which draws the `scene` and the `panel` of controls. Only
those last three need the `play` extra.
"""
