"""Reads what a release registers from its source, which is parsed and never run."""

import ast
import re
from collections.abc import Iterator, Mapping

from pytest_gpuconform.errors import InputError

_MODELS = "vllm/model_executor/models/registry.py"
_METHODS = "vllm/model_executor/layers/quantization/__init__.py"
_LEAST_CAPABILITY = re.compile(r"def get_min_capability\(.*\n(?:\s*#.*\n)*\s*return (\d+)\b")


def architectures(sources: Mapping[str, str]) -> list[str]:
    """The keys of `_VLLM_MODELS`, which leaves out those that the release has dropped."""
    tables = dict(_assignments(sources, _MODELS))

    def keys(table: ast.expr | None) -> Iterator[str]:
        if isinstance(table, ast.Name):
            yield from keys(tables.get(table.id))
        elif isinstance(table, ast.Dict):
            for key, value in zip(table.keys, table.values, strict=True):
                yield from [str(key.value)] if isinstance(key, ast.Constant) else keys(value)

    if not (names := sorted(set(keys(tables.get("_VLLM_MODELS"))))):
        raise InputError(f"{_MODELS} has no table _VLLM_MODELS")
    return names


def quantization_methods(sources: Mapping[str, str]) -> dict[str, int | None]:
    """Each with the least capability that its config class declares, where that is a plain number."""
    tables = dict(_assignments(sources, _METHODS))
    listed, classes = tables.get("QuantizationMethods"), tables.get("method_to_config")
    if listed is None or not isinstance(classes, ast.Dict):
        raise InputError(f"{_METHODS} has no QuantizationMethods and method_to_config")
    quantization = "\n".join(text for path, text in sources.items() if "/quantization/" in path)
    bodies = {body.partition("(")[0]: body for body in quantization.split("\nclass ")}
    least = {
        key.value: int(match[1])
        for key, value in zip(classes.keys, classes.values, strict=True)
        if isinstance(key, ast.Constant) and (match := _LEAST_CAPABILITY.search(bodies.get(ast.unparse(value), "")))
    }
    return {str(node.value): least.get(node.value) for node in ast.walk(listed) if isinstance(node, ast.Constant)}


def _assignments(sources: Mapping[str, str], path: str) -> Iterator[tuple[str, ast.expr]]:
    try:
        module = ast.parse(sources.get(path, ""))
    except SyntaxError as error:
        raise InputError(f"{path}: {error.msg}; a newer Python may parse it") from error
    for node in ast.walk(module):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield ast.unparse(target), node.value
