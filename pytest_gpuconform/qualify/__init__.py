"""`gpuconform qualify` and `verify`: the required checks, and the bundle."""
