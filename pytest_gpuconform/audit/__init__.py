"""Reads the GPU code in wheels and installed packages, and finds what each board lacks. Nothing is imported or run."""

from pytest_gpuconform.audit.installed import compiled_by_driver, describe_gap, installed_arch_lists

__all__ = ["compiled_by_driver", "describe_gap", "installed_arch_lists"]
