"""The public import path for reading and writing `results.json`. As a program, it prints the JSON Schema."""

from pytest_gpuconform.results.result_file import *  # noqa: F403
from pytest_gpuconform.results.result_file import json_schema

if __name__ == "__main__":
    print(json_schema(), end="")
