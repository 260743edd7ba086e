"""The catalogue of findings, and the reading of logs. Pure: text and facts in, findings out."""

from pytest_gpuconform.diagnosis.catalogue import finding, switches_for
from pytest_gpuconform.diagnosis.facts import Facts
from pytest_gpuconform.diagnosis.failures import component_of, diagnose, refusal
from pytest_gpuconform.diagnosis.sweeps import sweep_pattern
from pytest_gpuconform.diagnosis.switches import Switch

__all__ = ["Facts", "Switch", "component_of", "diagnose", "finding", "refusal", "sweep_pattern", "switches_for"]
