"""A released import path of `audit`."""

from pytest_gpuconform.audit import describe_gap, installed_arch_lists

__all__ = ["describe_gap", "installed_arch_lists"]
