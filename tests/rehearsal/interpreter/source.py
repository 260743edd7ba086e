"""Turns a kernel's source into a Python function that means what the compiler takes it to mean."""

import ast
import inspect

import triton.language as tl
from triton.runtime import interpreter


def function_of(kernel, replacements):
    """`replacements` are by id, for builtins that the kernel's module holds under names of its own."""
    tree = ast.fix_missing_locations(_AsCompiled().visit(ast.parse(kernel.src)))
    names = kernel.fn.__globals__ | inspect.getclosurevars(kernel.fn).nonlocals
    scope = {name: replacements.get(id(value), value) for name, value in names.items()}
    scope |= {"_as_tensor": _as_tensor, "_logical": _logical}
    defined = {}
    exec(compile(tree, f"<interpreted {kernel.__name__}>", "exec"), scope, defined)
    return defined[tree.body[0].name]


class _AsCompiled(ast.NodeTransformer):
    def visit_Assign(self, node):
        node.value = _call("_as_tensor", self.visit(node.value))
        return node

    def visit_For(self, node):
        if "static_range" not in ast.unparse(node.iter):
            node.body.insert(0, ast.Assign([node.target], ast.Name(node.target.id, ast.Load())))
        return self.generic_visit(node)

    def visit_BoolOp(self, node):
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(no_arguments, self.visit(value)) for value in node.values]
        return _call("_logical", ast.Constant(isinstance(node.op, ast.And)), *operands)


def _call(name, *arguments):
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _as_tensor(value):
    """A number in a variable is a tensor, unless the variable is declared a constexpr."""
    return interpreter.interpreter_semantic.to_tensor(value, False)


def _logical(is_and, first, *rest):
    """`and` and `or` work on each element of a block. Python would take any block for true."""
    result = first()
    for operand in rest:
        if isinstance(result, tl.tensor):
            result = result.logical_and(operand()) if is_and else result.logical_or(operand())
        elif bool(result) == is_and:
            result = operand()
    return result
