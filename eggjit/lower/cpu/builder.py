"""Writes one kernel as LLVM IR text, in explicit vectors. (Building it with llvmlite.ir takes too long.)"""

import itertools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

SIGNED = ("i8", "i16", "i32", "i64")
UNSIGNED = ("u8", "u16", "u32", "u64")
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
BITS = {"bool": 1} | {dtype: int(dtype.lstrip("iubf")) for dtype in (*SIGNED, *UNSIGNED, *FLOATS)}

_IN_REGISTERS = {dtype: f"i{bits}" for dtype, bits in BITS.items()} | dict.fromkeys(FLOATS, "float") | {"f64": "double"}
_IN_MEMORY = _IN_REGISTERS | {"bool": "i8", "f16": "half", "bf16": "i16"}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64"}
_SCALAR_OPS: dict[str, Callable[[int, int], int]] = dict(
    add=operator.add, sub=operator.sub, mul=operator.mul, udiv=operator.floordiv, urem=operator.mod, smin=min, smax=max
)

Scalar = int | str  # an i64, known or in a register


class Vector(NamedTuple):
    """A register or a literal. An f16 or bf16 is held as a float that is already rounded to that type."""

    name: str
    dtype: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {_IN_REGISTERS[self.dtype]}>"

    @property
    def typed(self) -> str:
        """The value as an instruction's operand list spells it."""
        return f"{self.type} {self.name}"


# A number stands for a constant with the type of the vector beside it.
Operand = Vector | float


class Builder:
    """Collects the body of `@task(ptr %buffers, i64 %task, ptr %scratch)`."""

    def __init__(self) -> None:
        self._declarations: dict[str, None] = {}
        self._variables: list[str] = []
        self._body: list[str] = []
        self._serial = itertools.count()

    def emit(self, instruction: str) -> None:
        self._body.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._serial)}"
        self._body.append(f"  {name} = {instruction}")
        return name

    def declare(self, text: str) -> None:
        """Add a line to the module, once."""
        self._declarations[text] = None

    def variable(self, llvm_type: str) -> str:
        """A pointer to a stack slot. It becomes a register if it is only loaded and stored at fixed offsets."""
        name = f"%v{next(self._serial)}"
        self._variables.append(f"  {name} = alloca {llvm_type}")
        return name

    def module(self) -> str:
        header = "define void @task(ptr noalias %buffers, i64 %task, ptr noalias %scratch) nounwind {"
        return "\n".join([*self._declarations, header, "entry:", *self._variables, *self._body, "  ret void", "}", ""])

    # Control flow

    @contextmanager
    def loop(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> Iterator[str]:
        """Repeat the body for each i64 in `range(start, stop, step)`. The step is positive."""
        serial = next(self._serial)
        loop, counter = f"loop{serial}", f"%v{serial}"
        self._fall_into(loop)
        if isinstance(start, int) and isinstance(stop, int):
            entered = "true" if start < stop else "false"
        else:
            entered = self.assign(f"icmp slt i64 {start}, {stop}")
        self.emit(f"br i1 {entered}, label %{loop}.body, label %{loop}.end")
        self._body.append(f"{loop}.body:")
        self.emit(f"{counter} = phi i64 [{start}, %{loop}], [{counter}.next, %{loop}.latch]")
        yield counter
        self._fall_into(f"{loop}.latch")
        self.emit(f"{counter}.next = add nsw i64 {counter}, {step}")
        again = self.assign(f"icmp slt i64 {counter}.next, {stop}")
        self.emit(f"br i1 {again}, label %{loop}.body, label %{loop}.end, !llvm.loop !{serial}")
        self._body.append(f"{loop}.end:")
        hints = '!{!"llvm.loop.unroll.disable"}, !{!"llvm.loop.vectorize.enable", i1 false}'
        self.declare(f"!{serial} = distinct !{{!{serial}, {hints}}}")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        """Run the body if a scalar i1 is true."""
        block = f"when{next(self._serial)}"
        self.emit(f"br i1 {condition}, label %{block}, label %{block}.end")
        self._body.append(f"{block}:")
        yield
        self._fall_into(f"{block}.end")

    def interleaved(self, jobs: Sequence[Callable[[], Vector]]) -> list[Vector]:
        """Run independent jobs and deal out their instructions in turn, so that one's latency hides behind another."""
        body, results, parts = self._body, [], []
        for job in jobs:
            self._body = []
            results.append(job())
            parts.append(self._body)
        if not any(line.endswith(":") for part in parts for line in part):
            parts = [[line for line in turn if line] for turn in itertools.zip_longest(*parts)]
        self._body = body
        body.extend(itertools.chain(*parts))
        return results

    def _fall_into(self, label: str) -> None:
        self._body += [f"  br label %{label}", f"{label}:"]

    # Making and moving vectors

    def constant(self, value: float, dtype: str, lanes: int) -> Vector:
        return Vector(_literal(float(value).hex() if dtype in FLOATS else int(value), dtype), dtype, lanes)

    def splat(self, one_lane: Vector, lanes: int) -> Vector:
        """A vector that has the lanes already stays as it is."""
        if one_lane.lanes == lanes or one_lane.name.startswith("splat"):
            return one_lane._replace(lanes=lanes)
        return self.shuffle(one_lane, [0] * lanes)

    def shuffle(self, a: Vector, lanes: Sequence[int], b: Vector | None = None) -> Vector:
        """Pick lanes from `a` followed by `b`. The two may differ in length."""
        lanes = list(lanes)
        if lanes == list(range(a.lanes)):
            return a
        if b is not None and b.lanes != a.lanes:
            width = max(a.lanes, b.lanes)
            lanes = [lane if lane < a.lanes else lane - a.lanes + width for lane in lanes]
            a, b = (self.shuffle(v, [lane % v.lanes for lane in range(width)]) for v in (a, b))
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        second = "poison" if b is None else b.name
        name = self.assign(f"shufflevector {a.typed}, {a.type} {second}, <{len(lanes)} x i32> <{mask}>")
        return Vector(name, a.dtype, len(lanes))

    def load(self, pointer: str, dtype: str, lanes: int, offsets: Vector | None = None) -> Vector:
        """Consecutive elements, or those at `offsets`."""
        stored = f"<{lanes} x {_IN_MEMORY[dtype]}>"
        if offsets is None:
            name = self.assign(f"load {stored}, ptr {pointer}, align {_alignment(dtype)}")
        else:
            name = self.assign(f"call {stored} @llvm.masked.gather{self._spread(pointer, dtype, offsets, '', stored)}")
        if dtype == "bool":
            return self.compare("ne", Vector(name, "u8", lanes), 0)
        if dtype == "f16":
            name = self.assign(f"fpext {stored} {name} to <{lanes} x float>")
        if dtype == "bf16":
            widened = self.cast("zext", Vector(name, "u16", lanes), "u32")
            return self.cast("bitcast", self.binary("shl", widened, 16), dtype)
        return Vector(name, dtype, lanes)

    def store(self, pointer: str, value: Vector, offsets: Vector | None = None) -> None:
        stored, name = f"<{value.lanes} x {_IN_MEMORY[value.dtype]}>", value.name
        if value.dtype == "bool":
            name = self.cast("zext", value, "u8").name
        if value.dtype == "f16":
            name = self.assign(f"fptrunc {value.typed} to {stored}")
        if value.dtype == "bf16":
            name = self.cast("trunc", self.binary("lshr", self.bits(value), 16), "u16").name
        if offsets is None:
            self.emit(f"store {stored} {name}, ptr {pointer}, align {_alignment(value.dtype)}")
        else:
            self.emit(f"call void @llvm.masked.scatter{self._spread(pointer, value.dtype, offsets, name, stored)}")

    def _spread(self, pointer: str, dtype: str, offsets: Vector, value: str, stored: str) -> str:
        """The suffix and operands of a scatter of `value`, or of a gather. Newer LLVMs upgrade this older form."""
        lanes, element = offsets.lanes, _IN_MEMORY[dtype]
        places = self.assign(f"getelementptr {element}, ptr {pointer}, {offsets.typed}")
        suffix = f".v{lanes}{_MANGLED.get(element, element)}.v{lanes}p0"
        operands = [(f"<{lanes} x ptr>", places), ("i32", _alignment(dtype)), (f"<{lanes} x i1>", "splat (i1 1)")]
        operands = [(stored, value), *operands] if value else [*operands, (stored, "poison")]
        function = "void @llvm.masked.scatter" if value else f"{stored} @llvm.masked.gather"
        self.declare(f"declare {function}{suffix}({', '.join(kind for kind, _ in operands)})")
        return f"{suffix}({', '.join(f'{kind} {name}' for kind, name in operands)})"

    # Positions and addresses

    def scalar(self, op: str, x: Scalar, y: Scalar) -> Scalar:
        """Arithmetic on positions, done here if both are known. Division is for those that are not negative."""
        if isinstance(x, int) and isinstance(y, int):
            return _SCALAR_OPS[op](x, y)
        if (op, y) in (("add", 0), ("sub", 0), ("mul", 1), ("udiv", 1)):
            return x
        if (op, y) in (("mul", 0), ("urem", 1)):
            return 0
        if (op, x) == ("add", 0):
            return y
        is_call = op in ("smin", "smax")
        return self.assign(f"call i64 @llvm.{op}.i64(i64 {x}, i64 {y})" if is_call else f"{op} i64 {x}, {y}")

    def advanced(self, pointer: str, dtype: str, count: Scalar) -> str:
        return self.assign(f"getelementptr {_IN_MEMORY[dtype]}, ptr {pointer}, i64 {count}") if count else pointer

    def spread(self, position: Scalar, lanes: int) -> Vector:
        """A position, as i32 in every lane."""
        if isinstance(position, int):
            return self.constant(position, "i32", lanes)
        narrow = self.assign(f"trunc i64 {position} to i32")
        return self.splat(Vector(self.assign(f"bitcast i32 {narrow} to <1 x i32>"), "i32", 1), lanes)

    def ramp(self, start: int, step: int, lanes: int, dtype: str = "i32") -> Vector:
        return Vector(f"<{', '.join(f'{dtype} {start + step * lane}' for lane in range(lanes))}>", dtype, lanes)

    # Single instructions, with LLVM's meaning. `elementwise.apply` has XLA's.

    def like(self, model: Vector, value: Operand) -> Vector:
        return value if isinstance(value, Vector) else self.constant(value, model.dtype, model.lanes)

    def binary(self, opcode: str, a: Vector, b: Operand) -> Vector:
        return Vector(self.assign(f"{opcode} {a.typed}, {self.like(a, b).name}"), a.dtype, a.lanes)

    def compare(self, predicate: str, a: Vector, b: Operand) -> Vector:
        opcode = "fcmp" if a.dtype in FLOATS else "icmp"
        return Vector(self.binary(f"{opcode} {predicate}", a, b).name, "bool", a.lanes)

    def select(self, condition: Vector, on_true: Operand, on_false: Vector) -> Vector:
        name = self.assign(f"select {condition.typed}, {self.like(on_false, on_true).typed}, {on_false.typed}")
        return on_false._replace(name=name)

    def cast(self, opcode: str, a: Vector, dtype: str) -> Vector:
        return Vector(self.assign(f"{opcode} {a.typed} to <{a.lanes} x {_IN_REGISTERS[dtype]}>"), dtype, a.lanes)

    def bits(self, a: Vector) -> Vector:
        """The register that holds a float, as a signed integer."""
        return self.cast("bitcast", a, "i64" if a.dtype == "f64" else "i32")

    def intrinsic(self, name: str, a: Vector, *others: Operand) -> Vector:
        """Call `llvm.<name>`, whose operands and result all have one type."""
        element = _MANGLED.get(_IN_REGISTERS[a.dtype], _IN_REGISTERS[a.dtype])
        operands = ", ".join([a.typed, *(self.like(a, other).typed for other in others)])
        call = f"call {a.type} @llvm.{name}.v{a.lanes}{element}({operands})"  # an intrinsic needs no declaration
        return Vector(self.assign(call), a.dtype, a.lanes)


@lru_cache(maxsize=1024)
def _literal(value: str | int, dtype: str) -> str:
    """A float comes in hexadecimal, because as a cache key -0.0 would equal 0.0."""
    if isinstance(value, str):
        with np.errstate(over="ignore"):
            rounded = float(FLOATS[dtype](float.fromhex(value)))
        text = "0x" + struct.pack(">d", rounded).hex()  # LLVM spells a float as the double equal to it
    else:
        text = str(value % (1 << BITS[dtype]))
    return f"splat ({_IN_REGISTERS[dtype]} {text})"


def _alignment(dtype: str) -> int:
    return max(BITS[dtype] // 8, 1)
