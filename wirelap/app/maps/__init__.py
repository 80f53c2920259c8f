"""`build`, `info`, `plot` and `detectors`: the commands that make and show maps."""
