"""Where a run's rows go, beside `metrics.csv`."""
