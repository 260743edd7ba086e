"""A stack to run the suite in, other than this interpreter."""
