"""Released import paths. Their code is in `qualify`."""
