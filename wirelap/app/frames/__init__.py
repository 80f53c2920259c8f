"""`check`, `project`, `image` and `demo`: the commands that take a map and frames."""
