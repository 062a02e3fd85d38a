"""Runs: training that can be stopped and resumed.

`config` holds a run's settings, `build` makes an agent of them, and `training` trains it into a
`folder`. Its rows go to `metrics`, `loggers` and `progress`, and `plots` draws them. `given`
lets Python's objects stand among the settings.
"""
