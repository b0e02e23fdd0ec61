"""Recompiles a method so that it passes each chain of child calls to `run_layers`.

Note [Peephole rewriting]
`self.act(self.bn(self.conv(x)))` becomes `run_layers(x, self.conv, self.bn, self.act)`, whose
result is by definition that of the three calls. The rest of the method is compiled unchanged, and
nothing is traced, so branches, attribute reads and type checks behave as before. Consecutive
statements count as one chain only if no other code can read the variable between them.
"""

import __future__

import ast
import inspect
import warnings
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from focusops.nn.conv_chain import run_layers

# A keyword-only parameter passes `run_layers` in, which leaves the method's globals untouched.
_RUNNER_PARAMETER = "_focusops_run_layers"
# A method that uses one of these can read a local variable without naming it.
_INTROSPECTION_NAMES = frozenset(("locals", "vars", "dir", "eval", "exec", "f_locals"))


class ChildNames(NamedTuple):
    """The attribute names of the children that can start a chain, and that can continue one."""

    convs: frozenset[str]
    epilogues: frozenset[str]


def rewrite_method(method: FunctionType, child_names: ChildNames) -> FunctionType | None:
    """Return `method` with its chains rewritten, or None if it has no chain or no source."""
    code = method.__code__
    used_names = frozenset(code.co_names)
    if not (code.co_argcount and used_names & child_names.convs):
        return None
    if not used_names & child_names.epilogues or used_names & _INTROSPECTION_NAMES:
        return None
    if (tree := _parse_verified_source(code)) is None:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and _is_definition_of(node, code):
            rewriter = _ChainRewriter(node, code, child_names)
            break
    else:
        return None
    rewriter.rewrite()
    new_code = _compile_method(ast.fix_missing_locations(tree), code)
    # A local variable that lost its only assignment would be compiled as a global one.
    if not (rewriter.chain_count and new_code and used_names.issuperset(new_code.co_names)):
        return None
    result = FunctionType(
        new_code, method.__globals__, None, method.__defaults__, method.__closure__
    )
    result.__kwdefaults__ = (method.__kwdefaults__ or {}) | {_RUNNER_PARAMETER: run_layers}
    return result


def _parse_verified_source(code: CodeType) -> ast.Module | None:
    """Return a syntax tree that compiles to exactly `code`. The file may have changed since."""
    try:
        with warnings.catch_warnings(action="ignore"):
            file_tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):  # fmt: skip
        return None
    # A notebook compiles each top-level statement alone, and the file's imports affect bytecode.
    statements = [s for s in file_tree.body if (s.end_lineno or 0) >= code.co_firstlineno]
    trees = ast.Module(statements[:1], []), file_tree
    return next((tree for tree in trees if _compile_method(tree, code) == code), None)


def _is_definition_of(definition: ast.FunctionDef, code: CodeType) -> bool:
    first_line = min([definition.lineno, *(node.lineno for node in definition.decorator_list)])
    return (definition.name, first_line) == (code.co_name, code.co_firstlineno)


def _compile_method(tree: ast.Module, original: CodeType) -> CodeType | None:
    """Compile `tree` without running it, and return the code that corresponds to `original`."""
    flags = original.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore"):
            module_code = compile(tree, original.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return None
    key = original.co_qualname, original.co_firstlineno
    return next(
        (c for c in _walk_code(module_code) if (c.co_qualname, c.co_firstlineno) == key), None
    )


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


class _ChainRewriter(ast.NodeTransformer):
    """Rewrites `definition`, the source of `code`, in place. See Note [Peephole rewriting]."""

    def __init__(self, definition: ast.FunctionDef, code: CodeType, child_names: ChildNames):
        self.definition, self.child_names = definition, child_names
        self.self_name = code.co_varnames[0]
        # Closures can read a cell variable at any time.
        self.local_names = set(code.co_varnames[1:]) - set(code.co_cellvars)
        self.name_counts = _count_names(definition)
        self.chain_count = 0

    def rewrite(self) -> None:
        definition = self.definition
        definition.body = [self.visit(node) for node in self._merge_statements(definition.body)]
        definition.args.kwonlyargs.append(ast.arg(_RUNNER_PARAMETER))
        definition.args.kw_defaults.append(ast.Constant(None))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        calls = self._match_chain(node)
        if len(calls) < 2:
            return self.generic_visit(node)
        self.chain_count += 1
        arguments = [self.visit(calls[0].args[0]), *(call.func for call in calls)]
        runner = ast.Name(_RUNNER_PARAMETER, ast.Load())
        return ast.copy_location(ast.Call(runner, arguments, []), node)

    def _merge_statements(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Turn `y = self.conv(x)` and `y = self.bn(y)` into `y = self.bn(self.conv(x))`."""
        merged: list[ast.stmt] = []
        for statement in statements:
            # Not `try` or `with`: they can catch an exception and then read the variable.
            if isinstance(statement, ast.If | ast.For | ast.While):
                statement.body = self._merge_statements(statement.body)
                statement.orelse = self._merge_statements(statement.orelse)
            if merged and self._inline_assignment(merged[-1], statement):
                merged.pop()
            merged.append(statement)
        return merged

    def _inline_assignment(self, previous: ast.stmt, statement: ast.stmt) -> bool:
        """Move the chain that `previous` assigns into `statement`, if that is its only reader."""
        variable = _get_assigned_name(previous)
        if variable not in self.local_names or not isinstance(statement, ast.Assign | ast.Return):
            return False
        assert isinstance(previous, ast.Assign)
        calls = self._match_leading_epilogues(statement.value)
        if not (
            calls and _is_name(calls[0].args[0], variable) and self._match_chain(previous.value)
        ):
            return False
        # `previous` and `calls[0]` account for two occurrences of the name.
        is_dead = self.name_counts[variable] == 2
        if isinstance(statement, ast.Return) or _get_assigned_name(statement) == variable:
            assert statement.value is not None
            is_dead = _count_names(statement.value)[variable] == 1
        if is_dead:
            calls[0].args[0] = previous.value
        return is_dead

    def _match_leading_epilogues(self, node: ast.expr | None) -> list[ast.Call]:
        """Return the epilogue calls that `node` evaluates first, as in `relu(self.bn(y) + x)`."""
        calls = self._match_calls(node, self.child_names.epilogues)
        match calls[0].args[0] if calls else node:
            case ast.BinOp(operand) | ast.Call(
                ast.Name() | ast.Attribute(ast.Name()), [operand, *_]
            ):
                return self._match_leading_epilogues(operand)
        return calls

    def _match_chain(self, node: ast.expr) -> list[ast.Call]:
        """Return the calls of `epilogue(...(conv(x)))`, innermost first, or an empty list."""
        epilogues = self._match_calls(node, self.child_names.epilogues)
        convs = self._match_calls(
            epilogues[0].args[0] if epilogues else node, self.child_names.convs
        )
        return [convs[-1], *epilogues] if convs else []

    def _match_calls(self, node: ast.expr | None, names: frozenset[str]) -> list[ast.Call]:
        """Return the nested one-argument calls of `self.<name>` at `node`, innermost first."""
        match node:
            case ast.Call(ast.Attribute(owner, name), [argument], []) if (
                name in names
                and _is_name(owner, self.self_name)
                and not isinstance(argument, ast.Starred)
            ):
                return [*self._match_calls(argument, names), node]
        return []


def _get_assigned_name(statement: ast.stmt) -> str:
    """Return the variable of `variable = value`, or an empty string for any other statement."""
    match statement:
        case ast.Assign([ast.Name(name)]):
            return name
    return ""


def _count_names(node: ast.AST) -> Counter[str]:
    return Counter(child.id for child in ast.walk(node) if isinstance(child, ast.Name))


def _is_name(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
