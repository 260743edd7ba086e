"""Python imports this in every process of a rehearsal: children, vLLM's workers and servers."""

from tests.rehearsal import hooks

hooks.install()
