"""A released import path and command."""

from pytest_gpuconform.qualify.required_checks import *  # noqa: F403
from pytest_gpuconform.session.required_checks import collect_list as collect_list
from pytest_gpuconform.session.required_checks import main

if __name__ == "__main__":
    main()
