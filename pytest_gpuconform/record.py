"""The public import path of the record's types."""

from pytest_gpuconform.results.record import *  # noqa: F403
