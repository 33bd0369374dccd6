"""Finds, by reading the source, the statements that only CUDA reaches. It errs on the side of too many.

A statement counts if it calls into CUDA, NCCL or FlashAttention by name, if it runs only when a condition says that the
device is a GPU, or if it lies in a function that is named after one of these or that only such statements use.
"""

import ast
import re
from collections import defaultdict

_CUDA_NAME = re.compile(r"cuda|cudnn|nccl|flash|pin_memory|on_gpu", re.IGNORECASE)
_LIBRARY_NAME = re.compile(r"cuda|cudnn|nccl|ProcessGroupNCCL|_flash_attention_\w+|pin_memory")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_EXITS = (ast.Return, ast.Raise, ast.Continue, ast.Break)


def cuda_lines(sources):
    """Returns the first line of each such statement, by file. `sources` has the text of each file."""
    trees = {file: ast.parse(text) for file, text in sources.items()}
    found = {statement for tree in trees.values() for statement in _guarded(tree)}
    users, definitions = defaultdict(set), defaultdict(list)
    for statement in (each for tree in trees.values() for each in _statements(tree.body)):
        if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            definitions[statement.name].append(statement)
        for node in _own_nodes(statement):
            if (name := _name(node)) and isinstance(node.ctx, ast.Load):
                users[name].add(statement)
                if isinstance(node, ast.Attribute) and _LIBRARY_NAME.fullmatch(name):
                    found.add(statement)

    def is_only_for_cuda(name):
        return _CUDA_NAME.search(name) or (users[name] and users[name] <= found)

    while names := list(filter(is_only_for_cuda, definitions)):
        for name in names:
            found.update(each for definition in definitions.pop(name) for each in _statements(definition.body))
    lines = {file: [each.lineno for each in _statements(tree.body) if each in found] for file, tree in trees.items()}
    return {file: sorted(set(numbers)) for file, numbers in lines.items() if numbers}


def _guarded(tree):
    """Yields the statements of the branches that need a GPU, and those after a branch by which a CPU leaves."""
    for block in (block for node in ast.walk(tree) for _, block in ast.iter_fields(node) if isinstance(block, list)):
        for index, branch in enumerate(block):
            if isinstance(branch, ast.If):
                if _needs_gpu(branch.test, True):
                    yield from _statements(branch.body)
                if _needs_gpu(branch.test, False):
                    rest = block[index + 1 :] if isinstance(branch.body[-1], _EXITS) else []
                    yield from _statements(branch.orelse + rest)


def _needs_gpu(test, outcome):
    """Tells whether the condition can have that outcome only with a GPU."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _needs_gpu(operand, not outcome)
        case ast.BoolOp(op=operator, values=values):
            return (any if isinstance(operator, ast.And) == outcome else all)(_needs_gpu(v, outcome) for v in values)
        case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot() as operator], comparators=[ast.Constant(value=None)]):
            return _needs_gpu(left, outcome == isinstance(operator, ast.IsNot))
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() as operator], comparators=[ast.Constant("cpu" | "cuda" as kind)]):
            return outcome == (isinstance(operator, ast.Eq) == (kind == "cuda"))
        case ast.Attribute(attr="is_cpu"):
            return not outcome
    return outcome and any(_CUDA_NAME.search(_name(node) or "") for node in ast.walk(test))


def _name(node):
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _statements(block):
    return [node for statement in block for node in ast.walk(statement) if isinstance(node, ast.stmt)]


def _own_nodes(node):
    """Yields the expressions of a statement, without those of the statements inside it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield child
            yield from _own_nodes(child)
