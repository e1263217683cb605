"""Reads the text form that `str(program)` writes."""

import ast
import base64
import binascii
import math
import re
from typing import Any

import numpy as np

from eggjit import compat
from eggjit.diagnostics import Diagnostic, EggjitError, Source, error, limited, suggest
from eggjit.ir import foreign
from eggjit.ir.layout import Data, is_number
from eggjit.ir.op import OPS, IllTyped, is_shape
from eggjit.ir.program import Builder, Program
from eggjit.ir.types import DTYPES, KINDS, Type, scalar, tuple_of

MAX_CHARACTERS = 64 << 20
MAX_CODE = 8 << 20  # characters outside strings; a syntax tree takes a hundred times the memory of its text
MAX_PROBLEMS = 100
MAX_BODY_DEPTH = 32
MAX_EXPANDED_NODES = 1 << 20
MAX_ELEMENTS = 1 << 60
STATEMENT_FORM = "write `name: type = op(operands, attributes)`, and end with `return`"


class Unreadable(Exception):
    """A statement uses a value whose own statement was refused."""


def parse(text: str, file: str = "<text>") -> Program:
    """The last `def` of `text`. Raises EggjitError with every fault."""
    reader = Reader(Source(text, file, MAX_CHARACTERS))
    limited(re.sub(r"'[\w+/=]*'", "", text), f"{file}, less its constants,", MAX_CODE)
    program = None
    for definition in reader.source.parse("\n".join(reader.source.lines)).body:
        program = reader.attempt(reader.definition, definition)
    if reader.problems:
        raise EggjitError(*reader.problems)
    if program is None:
        raise error("P001", f"{file} holds no program", "start with `def main(x: f32[3]):`")
    return program


class Reader:
    def __init__(self, source: Source):
        self.source = source
        self.problems: list[Diagnostic] = []
        self.programs: dict[str, Program | None] = {}
        self.extent: dict[Program, tuple[int, int]] = {}  # depth, and nodes with every body written out

    def refuse(self, code: str, node: ast.AST, message: str, fix: str) -> EggjitError:
        return error(code, message, fix, self.source.place(node))

    def attempt(self, read: Any, *args: Any) -> Any:
        try:
            return read(*args) if len(self.problems) < MAX_PROBLEMS else None
        except EggjitError as problem:
            self.problems += problem.diagnostics
        except Unreadable:
            pass

    def definition(self, tree: ast.stmt) -> Program:
        if not isinstance(tree, ast.FunctionDef):
            raise self.refuse("P001", tree, "expected a program", "start with `def main(x: f32[3]):`")
        self.programs[tree.name] = None
        a = tree.args
        extras = a.posonlyargs or a.vararg or a.kwonlyargs or a.kwarg or a.defaults or tree.decorator_list
        if extras or len({arg.arg for arg in a.args}) < len(a.args):
            raise self.refuse("P001", tree, "inputs are distinct names with types", "write `def main(x: f32[3]):`")
        builder = Builder([self.type(arg.annotation or arg) for arg in a.args])
        names: dict[str, int | None] = {arg.arg: k for k, arg in enumerate(a.args)}
        *statements, last = tree.body
        for statement in statements:
            self.attempt(self.statement, statement, builder, names)
        if not isinstance(last, ast.Return) or last.value is None:
            raise self.refuse("P002", last, "the program does not end with `return`", STATEMENT_FORM)
        results = last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]
        program = builder.finish([self.value(result, builder, names) for result in results])
        if any(t.dtype == "tuple" for t in program.input_types + program.output_types):
            raise self.refuse("P005", tree, "a program takes and gives arrays", "take a tuple apart with `item`")
        inner = [self.extent[body] for node in program.nodes for body in node.bodies]
        depth, count = 1 + max((d for d, _ in inner), default=0), len(program.nodes) + sum(n for _, n in inner)
        if depth > MAX_BODY_DEPTH or count > MAX_EXPANDED_NODES:
            limits = f"bodies nest over {MAX_BODY_DEPTH} deep, or hold over {MAX_EXPANDED_NODES:,} nodes"
            raise self.refuse("P009", tree, limits, "split the program")
        self.programs[tree.name], self.extent[program] = program, (depth, count)
        return program

    def statement(self, tree: ast.stmt, builder: Builder, names: dict[str, int | None]) -> None:
        match tree:
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                pass
            case ast.Assign([ast.Name(name)], value):
                annotation = None  # type: ignore[assignment]
            case _:
                raise self.refuse("P002", tree, "expected an assignment", STATEMENT_FORM)
        if name in names:
            raise self.refuse("P003", tree, f"`{name}` is assigned twice", "give each value its own name")
        try:
            stated = self.type(annotation) if annotation else None
            result = self.value(value, builder, names, stated)
        except (EggjitError, Unreadable):
            names[name] = None
            raise
        names[name] = result
        if stated and stated != builder.type(result):
            raise self.refuse("P005", annotation, f"`{name}` is {builder.type(result)}", "state that type, or none")

    def value(self, tree: ast.expr, builder: Builder, names: dict[str, int | None], stated: Type | None = None) -> int:
        if isinstance(tree, ast.Name):
            return self.look_up(tree, names)
        if not (isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)) or tree.keywords:
            raise self.refuse("P002", tree, "expected a name or a call without keywords", STATEMENT_FORM)
        op = tree.func.id
        if op not in OPS or op == "input":
            raise self.refuse("P004", tree, f"there is no op `{op}`", suggest(op, OPS, "see docs/ir.md"))
        usage = f"the form is {op}({', '.join(['operands', *OPS[op].attrs])}); see docs/ir.md"
        needs_type = "type" in OPS[op].attrs
        split = max(0, len(tree.args) - len(OPS[op].attrs) + needs_type)
        args = [self.value(arg, builder, names) for arg in tree.args[:split]]
        attrs = [self.attribute(arg) for arg in tree.args[split:]]
        if needs_type and not stated:
            raise self.refuse("P005", tree, f"the type of `{op}` cannot be inferred", "write `name: type = ...`")
        if op == "full" and len(attrs) == 3 and is_number(attrs[0]) and KINDS.get(str(attrs[2])) == "f":
            attrs[0] = attrs[0] if isinstance(attrs[0], complex) else scalar(attrs[0], attrs[2])
        try:
            result = builder.add(op, args, *attrs, *[stated] * needs_type)
            if op == "primitive" and "host(" not in repr(attrs):
                foreign.check([builder.type(k) for k in args], *attrs, stated)
        except IllTyped as problem:
            raise self.refuse("P005", tree, str(problem), usage) from None
        self.sized(builder.type(result), tree)
        return result

    def look_up(self, tree: ast.Name, names: dict[str, Any]) -> Any:
        if tree.id not in names:
            fix = suggest(tree.id, list(names)[-200:], "define it before this line")
            raise self.refuse("P006", tree, f"`{tree.id}` is not defined", fix)
        if names[tree.id] is None:
            raise Unreadable
        return names[tree.id]

    def sized(self, kind: Type, tree: ast.AST) -> Type:
        if not is_shape(kind.shape) or math.prod(filter(None, kind.shape)) > MAX_ELEMENTS:
            raise self.refuse("P007", tree, "this is not the shape of an array", "use sizes from 0 that fit in memory")
        return kind

    def type(self, tree: ast.AST) -> Type:
        match tree:
            case ast.Subscript(ast.Name("tuple"), parts):
                return tuple_of(*map(self.type, parts.elts if isinstance(parts, ast.Tuple) else [parts]))
            case ast.Subscript(ast.Name() | ast.Constant() as dtype, sizes):
                shape = self.attribute(sizes)
                return self.sized(Type(shape if type(shape) is tuple else (shape,), self.type(dtype).dtype), tree)
            case ast.Name(name) if name in DTYPES:
                return Type((), name)
            case ast.Constant(str(name)) if compat.other_dtype(name) is not None:
                return Type((), name)
        raise self.refuse("P007", tree, "expected a type", f"write `f32[2, 3]`, with one of {', '.join(DTYPES)}")

    def attribute(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(None | bool() | int() | float() | str() as value):
                return value
            case ast.Name("inf" | "nan" as name):
                return float(name)
            case ast.UnaryOp(ast.USub(), operand) if type(value := self.attribute(operand)) in (int, float):
                return -value  # type: ignore[operator]
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.attribute, items))
            case ast.Name():
                return self.look_up(tree, self.programs)
            case ast.Call(ast.Name("complex"), [_, _] as parts) if all(
                type(x) is float for x in map(self.attribute, parts)
            ):
                return complex(*map(self.attribute, parts))
            case ast.Call(ast.Name("data"), [kind, content]):
                return self.data(tree, self.type(kind), self.attribute(content))
            case ast.Call(ast.Name("host"), [ast.Constant(str(name))]):
                if found := foreign.Host.alive.get(name):
                    return found
                raise self.refuse("P008", tree, "this Python object is not in this process", "trace the function again")
        raise self.refuse("P002", tree, "expected an attribute", "write a number, a string, a tuple or a body's name")

    def data(self, tree: ast.expr, kind: Type, content: Any) -> Data:
        try:
            dtype = DTYPES[kind.dtype]
            if isinstance(content, str):
                return Data(np.frombuffer(base64.b64decode(content, validate=True), dtype).reshape(kind.shape))
            with np.errstate(all="ignore"):
                return Data(np.array(content, dtype).reshape(kind.shape))
        except (ValueError, TypeError, KeyError, OverflowError, binascii.Error):
            raise self.refuse("P005", tree, f"this is not the data of {kind}", "list each element once") from None
