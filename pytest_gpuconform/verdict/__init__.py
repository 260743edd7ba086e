"""What a record amounts to: causes, regressions, waivers and the exit status."""
