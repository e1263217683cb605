"""Checks the two sides of a rule, and turns the left into patterns."""

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from eggjit.diagnostics import suggest
from eggjit.ir import OPS
from eggjit.ir.op import NAMED_OPS
from eggjit.rules.expression import CONSTANTS, EVALUATORS, OPERATORS, clauses_of
from eggjit.rules.functions import FUNCTIONS, takes
from eggjit.rules.pattern import Pattern, Variable
from eggjit.rules.statement import REFERENCE, Statement

MAX_SIZE = 2000  # of one side's syntax tree, with declared ops written out
MAX_PATTERN_OPS = 12


class Definition(NamedTuple):
    """An op that a rule file declares."""

    parameters: tuple[str, ...]
    meaning: ast.expr


class Sides:
    def __init__(self, statement: Statement, families: dict[str, tuple[str, ...]], definitions: dict[str, Definition]):
        self.refuse, self.families, self.definitions = statement.refuse, families, definitions
        self.has_declared_ops = any(token in definitions for token, _ in statement.tokens)
        self.arrays: set[str] = set()  # the variables that stand for operands
        self.chosen: set[str] = set()  # the families that the left side picks a member of

    def expanded(self, tree: Any) -> Any:
        """With each declared op replaced by its meaning, which takes the place of the call in messages."""
        budget = itertools.count(MAX_SIZE, -1)

        def rebuilt(node: Any, values: dict[str, ast.expr], at: ast.AST | None, depth: int) -> Any:
            if not isinstance(node, ast.AST):
                return [rebuilt(x, values, at, depth) for x in node] if isinstance(node, list) else node
            if next(budget) <= 0 or depth > 100:
                raise self.refuse(
                    "R002", at or tree, "this is too large once its ops are written out", "split the rule"
                )
            if isinstance(node, ast.Name) and node.id in values:
                return rebuilt(values[node.id], {}, None, depth)
            new = copy.copy(node)
            for field, child in ast.iter_fields(node):
                setattr(new, field, rebuilt(child, values, at, depth + 1))
            new = ast.copy_location(new, at) if at else new
            if isinstance(new, ast.Call) and (known := self.definitions.get(getattr(new.func, "id", ""))):
                if (
                    new.keywords
                    or len(new.args) != len(known.parameters)
                    or any(isinstance(x, ast.Starred) for x in new.args)
                ):
                    raise self.refuse("R006", new, "wrong number of arguments", f"pass {', '.join(known.parameters)}")
                return rebuilt(known.meaning, dict(zip(known.parameters, new.args)), new, depth + 1)
            return new

        return rebuilt(tree, {}, None, 0) if self.has_declared_ops else tree

    def callee(self, tree: ast.Call, others: Iterable[str] = ()) -> str:
        name = getattr(tree.func, "id", None)
        if name is None or tree.keywords:
            raise self.refuse("R004", tree, "a call names an op or a function, and has no keywords")
        known = [*NAMED_OPS, *self.families, *others]
        if name not in known:
            fix = suggest(name, [*known, *self.definitions], REFERENCE)
            raise self.refuse("R005", tree, f"there is no op{' or function' * bool(others)} `{name}`", fix)
        return name

    def signature(self, tree: ast.Call, name: str) -> tuple[tuple[str, ...], int | None]:
        """The ops that a call may be, and how many attributes it spells out. A mixed family carries them unseen."""
        ops = self.families.get(name, (name,))
        attrs = {tuple(OPS[op].attrs) for op in ops}
        spelled = attrs.pop() if len(attrs) == 1 else None
        fixed = sum(not isinstance(arg, ast.Starred) for arg in tree.args) - len(spelled or ())
        starred = any(isinstance(arg, ast.Starred) for arg in tree.args)
        fits = lambda arity: (starred or fixed >= 0) if arity is None else fixed == arity or (starred and fixed < arity)
        if not any(fits(OPS[op].arity) for op in ops):
            arity = OPS[ops[0]].arity
            form = ", ".join([*(["*xs"] if arity is None else "xyz"[:arity]), *(spelled or ())])
            raise self.refuse("R006", tree, f"wrong number of arguments to `{name}`", f"write {name}({form})")
        return tuple(op for op in ops if fits(OPS[op].arity)), None if spelled is None else len(spelled)

    # The left side

    def left(self, trees: Sequence[ast.expr]) -> tuple[list[tuple[Pattern, ...]], set[str]]:
        """Each form that the patterns can take, and the names that they bind."""
        trees = [self.expanded(tree) for tree in trees]
        if sum(isinstance(node, ast.expr) for tree in trees for node in ast.walk(tree)) > 20 * MAX_PATTERN_OPS:
            raise self.refuse("R002", trees[0], "the left side is too large", "split the rule")
        forms = list(itertools.islice(itertools.product(*map(self.patterns, trees)), 9))
        if len(forms) > 8 or sum(bool(p.ops) for top in forms[0] for p in top.walk()) > MAX_PATTERN_OPS:
            limits = f"{MAX_PATTERN_OPS} ops, or 3 of maybe_view"
            raise self.refuse("R002", trees[0], f"the left side has over {limits}", "split the rule")
        roles: dict[str, str] = {}
        for position, (tree, top) in enumerate(zip(trees, forms[0])):
            if not all(form[position].ops for form in forms):
                raise self.refuse("R007", tree, "this pattern would match every value", "apply an op to it")
            found = list(variables(top))
            if position and not any(role == roles.get(name) == "an operand" for name, role in found):
                raise self.refuse("R007", tree, "this pattern shares no operand with those before it", "share one")
            for name, role in found:
                if roles.setdefault(name, role) != role:
                    message = f"`{name}` is both {role} and {roles[name]}"
                    raise self.refuse("R008", tree, message, "give each its own name")
        self.arrays = {name for name, role in roles.items() if role == "an operand"}
        self.chosen = {name for name, role in roles.items() if role == "a family"}
        return forms, set(roles)

    def patterns(self, tree: ast.expr) -> list[Pattern]:
        return [replace(pattern, tree=tree) for pattern in self.forms(tree)]

    def forms(self, tree: ast.expr) -> list[Pattern]:
        if isinstance(number := literal(tree), int | float):
            return [Pattern(("full",), attrs=(number,), form="literal")]
        match tree:
            case ast.Name(name):
                return [Pattern(names=(name,) * (name != "_"))]
            case ast.NamedExpr(ast.Name(name), value):
                return [replace(p, names=(name, *p.names)) for p in self.patterns(value)]
            case ast.Attribute(value, "T"):
                return self.over([value], Pattern(("view",), form="transpose"))
            case ast.BinOp(left, ast.MatMult(), right):
                return self.over([left, right], Pattern(("einsum",), form="matmul"))
            case ast.BinOp(left, ast.Pow(), right) if type(literal(right)) is int:
                return self.over([left], Pattern(("integer_pow",), attrs=(literal(right),)))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if spelled := op_of(op):
                return self.over([left, right], Pattern((spelled,)))
            case ast.UnaryOp(unary, value) if spelled := op_of(unary):
                return self.over([value], Pattern((spelled,)))
            case ast.Call(ast.Name("maybe_view"), [value, ast.Name(axes)], []):
                plain = [replace(p, own_axes=Variable(axes)) for p in self.patterns(value)]
                return self.over([value], Pattern(("view",), attrs=(Variable(axes), Variable("_")))) + plain
            case ast.Call():
                return self.call_patterns(tree, self.callee(tree))
        raise self.refuse("R004", tree, "this is not a pattern", "write ops, variables and numbers")

    def call_patterns(self, tree: ast.Call, name: str) -> list[Pattern]:
        ops, count = self.signature(tree, name)
        operands, rest = tree.args[: len(tree.args) - (count or 0)], None
        attrs = None if count is None else tuple(map(self.attribute, tree.args[len(operands) :]))
        if operands and isinstance(last := operands[-1], ast.Starred) and isinstance(last.value, ast.Name):
            operands, rest = operands[:-1], last.value.id
        return self.over(operands, Pattern(ops, rest=rest, attrs=attrs, family=name if name in self.families else None))

    def over(self, operands: Sequence[ast.expr], pattern: Pattern) -> list[Pattern]:
        forms = itertools.islice(itertools.product(*map(self.patterns, operands)), 9)
        return [replace(pattern, operands=form) for form in forms]

    def attribute(self, tree: ast.expr) -> Any:
        if isinstance(tree, ast.Tuple):
            return tuple(map(self.attribute, tree.elts))
        if (value := literal(tree)) is not Ellipsis:
            return value
        if isinstance(tree, ast.Name):
            return Variable(tree.id)
        raise self.refuse("R004", tree, "an attribute on the left is a name, a literal or a tuple of them")

    # The right side and the guards

    def checked_clauses(self, generators: Sequence[ast.comprehension], bound: set[str]) -> None:
        """Adds the names that the clauses bind to `bound`."""
        for clause in clauses_of(generators):
            if not isinstance(clause, ast.comprehension):
                self.checked_test(clause, bound)
                continue
            self.checked(clause.iter, bound, builds=False)
            for node in ast.walk(clause.target):
                if not isinstance(node, ast.Name | ast.Tuple | ast.Store) or getattr(node, "id", "") in self.families:
                    raise self.refuse("R004", clause.target, "`for` binds new names, or tuples of them")
                if isinstance(node, ast.Name) and node.id != "_":
                    bound.add(node.id)
                    self.arrays.discard(node.id)

    def checked_test(self, tree: ast.expr, bound: set[str]) -> None:
        self.forbid_arrays([tree])
        self.checked(tree, bound, builds=False)

    def forbid_arrays(self, trees: Iterable[ast.AST]) -> None:
        """`x != 0` would otherwise hold for every array, since no array is the number 0."""
        for tree in filter(self.is_array, trees):
            fix = "ask for a fact, as in `is_positive(x)` or `low(x) > 1`, or match `full(c, _, _)` and test `c`"
            raise self.refuse("R010", tree, f"a guard cannot see the elements of `{ast.unparse(tree)}`", fix)

    def is_array(self, tree: ast.AST) -> bool:
        return isinstance(tree, ast.Name) and tree.id in self.arrays

    def checked(self, tree: ast.AST, bound: set[str], builds: bool) -> None:
        """Guards cannot build: they may call functions, but not ops."""
        children: list[Any] = list(ast.iter_child_nodes(tree))
        match tree:
            case ast.Name(name) if name not in bound and name not in CONSTANTS:
                raise self.refuse("R009", tree, f"`{name}` is not bound", suggest(name, bound, "use it on the left"))
            case ast.ListComp(element, generators) | ast.GeneratorExp(element, generators):
                self.checked_clauses(generators, bound := set(bound))
                children = [element]
            case ast.Call(args=args):
                self.checked_call(tree, self.callee(tree, FUNCTIONS), bound, builds)
                children = args
            case ast.Tuple(children) | ast.List(children):
                pass
            case ast.IfExp(test, body, otherwise):
                self.checked_test(test, bound)
                children = [body, otherwise]
            case ast.BoolOp(_, tests) | ast.UnaryOp(ast.Not(), tests):
                for test in tests if isinstance(tests, list) else [tests]:
                    self.checked_test(test, bound)
                children = []
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]) if not builds:
                if any(literal(side) is not Ellipsis for side in (left, right)):
                    self.forbid_arrays(children)
            case ast.Compare(_, [ast.In() | ast.NotIn()]):
                pass
            case ast.Compare() | ast.BinOp() | ast.UnaryOp() | ast.Attribute(attr="T") if not builds:
                self.forbid_arrays(children)
            case ast.Constant() if literal(tree) is Ellipsis:
                raise self.refuse("R004", tree, "a rule cannot hold this literal")
            case ast.Attribute(attr=name) if name != "T":
                raise self.refuse("R004", tree, f"there is no `.{name}`", suggest(name, FUNCTIONS, "only `.T` exists"))
            case ast.expr() if type(tree) not in EVALUATORS:
                raise self.refuse("R004", tree, "a rule cannot hold this kind of expression")
        for child in children:
            if isinstance(child, ast.operator | ast.unaryop | ast.cmpop) and type(child) not in OPERATORS:
                raise self.refuse("R004", tree, "a rule cannot hold this operator", "call the op by name")
            if isinstance(child, ast.expr):
                self.checked(child.value if isinstance(child, ast.Starred) else child, bound, builds)

    def checked_call(self, tree: ast.Call, name: str, bound: set[str], builds: bool) -> None:
        if name in bound and name not in self.chosen:
            raise self.refuse("R008", tree, f"`{name}` is a variable here", "give the variable another name")
        if name in FUNCTIONS and name not in self.families:
            if not any(isinstance(arg, ast.Starred) for arg in tree.args) and (form := takes(name, len(tree.args))):
                raise self.refuse("R006", tree, f"wrong number of arguments to `{name}`", f"write {form}")
        elif not builds and (name != "abs" or any(map(self.is_array, tree.args))):
            raise self.refuse("R010", tree, f"a guard cannot apply the op `{name}`", "match it on the left")
        elif name in self.families and name not in bound:
            raise self.refuse("R009", tree, f"the left side does not choose a member of `{name}`", "use it there")
        else:
            self.signature(tree, name)


def op_of(operator: ast.AST) -> str | None:
    return OPERATORS.get(type(operator), (None,))[0]


def literal(tree: ast.expr) -> Any:
    """A literal's value, or Ellipsis."""
    match tree:
        case ast.Constant(int() as value):
            return value if abs(value) < 2**64 else Ellipsis
        case ast.Constant(None | float() | str() as value):
            return value
        case ast.Name(name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := literal(operand), int | float):
            return -number
    return Ellipsis


def variables(top: Pattern) -> Iterator[tuple[str, str]]:
    """Each name that a pattern binds, with what it stands for."""
    for pattern in top.walk():
        yield from ((name, "an operand") for name in pattern.names)
        yield from [(pattern.rest, "a list of operands")] if pattern.rest and pattern.rest != "_" else []
        yield from [(pattern.family, "a family")] if pattern.family else []
        attrs = list(pattern.attrs or ())
        for attr in attrs:
            attrs += attr if type(attr) is tuple else ()
            if isinstance(attr, Variable) and attr.name != "_":
                yield attr.name, "an attribute"
