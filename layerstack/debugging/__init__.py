"""`explain`, `check` and `watch`: looking at what the layers do."""
