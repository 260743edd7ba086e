"""`gpuconform run`: pytest --gpuconform with short option names."""

import click
import pytest

from pytest_gpuconform.session import launch

_SHORTENED = ("target", "level", "stage", "out", "timeout", "model", "trust-remote-code", "baseline", "waivers")
_LONG_NAMES = {f"--{name}": f"--gpuconform-{name}" for name in (*_SHORTENED, "trial-budget")}
_EXIT_STATUSES = {
    pytest.ExitCode.OK: 0,
    pytest.ExitCode.USAGE_ERROR: 2,
    pytest.ExitCode.NO_TESTS_COLLECTED: 2,
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> int:
    """Climb the ladder on each target and print the matrix.

    \b
      --target T           auto, cuda, cuda:N, cpu, sim:BOARD[@CUDA] or sim:all; repeatable
      --level L            quick, standard (the default) or full
      --stage S            only this stage; repeatable
      --out DIR            where the reports go (gpuconform-report)
      --timeout S          a fixed deadline for one check
      --model M            also check this model: a folder, config.json or hub name
      --trust-remote-code  let that model run code of its own
      --baseline F         an earlier results.json; only regressions fail the run
      --waivers F          a TOML file of known failures
      --trial-budget S     seconds per target for trying workarounds (600)

    Other arguments go to pytest: check ids, -k, -x, --lf, -n, --tx, --junitxml, --html.
    """
    spelled = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        spelled.append(_LONG_NAMES.get(name, name) + equals + value)
    status = launch.run_pytest(["--gpuconform", *spelled])
    return next((mapped for code, mapped in _EXIT_STATUSES.items() if code == status), 1)
