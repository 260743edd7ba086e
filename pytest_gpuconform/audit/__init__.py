"""Reads the GPU code in wheels and installed packages, and finds what each board lacks. Nothing is imported or run."""

from pytest_gpuconform.audit.installed import describe_gap, installed_arch_lists

__all__ = ["describe_gap", "installed_arch_lists"]
