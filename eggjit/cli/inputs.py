"""What the commands share: the optimizer's options, and a program or function named on the command line."""

import argparse
import contextlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eggjit.diagnostics import EggjitError, Place, error, read_text, suggest
from eggjit.options import KERNELS, NUMERICS

if TYPE_CHECKING:
    from eggjit.ir import Program, Type

TYPE_FORM = "write a type as in `f32[512,512]`, `i32[8]` or `f32`; `512x512` is short for the first"


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="FILE.py:FUNCTION, or a file of IR text")
    parser.add_argument(
        "types",
        nargs="*",
        metavar="TYPE",
        help="of each argument, as 'f32[512,512]' or 512x512 (default: example_args)",
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rules", action="append", default=[], metavar="FILE", help="add a rule file; may be repeated")
    add("--numerics", choices=NUMERICS, default="stable", help="the loosest class of rule that may fire")
    add("--target", help="a shipped target or a TOML file (default: the device at hand)")
    add("--kernels", choices=KERNELS, default="auto", help="when to generate kernels")


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `jit`, `optimize` or `explain`."""
    return {name: getattr(args, name) for name in ("rules", "numerics", "target", "kernels")}


def load_program(source: str, types: Sequence[str]) -> "Program":
    from eggjit.ir import parse
    from eggjit.ir.types import enough_bits
    from eggjit.tracing import trace

    if not names_function(source):
        if types:
            raise error("L003", f"{source} states its own types", "give types only after FILE.py:FUNCTION")
        return parse(read_text(source), source)
    function, arguments = load_function(source, types, abstract=True)
    with enough_bits(map(parse_type, types)), users_code(source.rpartition(":")[0]):
        return trace(function)(*arguments)


def names_function(source: str) -> bool:
    return source.endswith(".py") or ".py:" in source


def load_function(source: str, types: Sequence[str], abstract: bool = False) -> tuple[Callable[..., Any], list[Any]]:
    """Runs FILE.py. The arguments are random arrays of `types`, or else the file's `example_args`."""
    from eggjit.ir.foreign import abstract as shape_only

    file, _, name = source.rpartition(":")
    if not file.endswith(".py"):
        raise error("L001", f"{source} names no function", "write FILE.py:FUNCTION")
    kinds, names = list(map(parse_type, types)), run_file(file)
    if not callable(function := names.get(name)):
        known = [key for key, value in names.items() if callable(value)]
        raise error("L001", f"{file} has no function `{name}`", suggest(name, known, "define it at the top level"))
    if types:
        return function, list(map(shape_only, kinds)) if abstract else random_arrays(kinds)
    if not isinstance(examples := names.get("example_args"), tuple | list):
        fix = f"give a type for each, as in `{source} 512x512 512`, or define a tuple `example_args` in the file"
        raise error("L003", f"the arguments of `{name}` are not known", fix)
    return function, list(examples)


def run_file(file: str) -> dict[str, Any]:
    read_text(file)  # so that a missing file is no exception of the user's
    spec = importlib.util.spec_from_file_location("eggjit_source", file)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(Path(file).absolute().parent))  # as `python FILE` does
    with users_code(file):
        spec.loader.exec_module(module)
    return vars(module)


@contextlib.contextmanager
def users_code(file: str) -> Iterator[None]:
    """Keeps what it prints out of the result, and reports its exceptions at its own line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except EggjitError:
        raise
    except (Exception, SystemExit) as problem:
        frames = traceback.extract_tb(problem.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).absolute() == Path(file).absolute()]
        if not own and not isinstance(problem, SyntaxError | TypeError):  # the second is a wrong count of arguments
            raise
        place = Place(file, own[-1].lineno or 1, 0, own[-1].line or "") if own else None
        message = f"{type(problem).__name__}: {problem}".splitlines()[0]
        raise error("L002", message, "check the file, and the types of the arguments", place) from problem


def parse_type(word: str) -> "Type":
    from eggjit.ir import DTYPES, parse

    text = f"f32[{word.replace('x', ',')}]" if re.fullmatch(r"\d+(x\d+)*", word) else word
    if (found := re.fullmatch(r"(\w+)(\[[\d, ]+\])?", text)) and found[1] in DTYPES:
        with contextlib.suppress(EggjitError):
            return parse(f"def main(x: {text}):\n    return x").input_types[0]
    raise error("L003", f"{word!r:.60} is not a type", TYPE_FORM)


def random_arrays(types: Sequence["Type"]) -> list[Any]:
    """Seeded. Floats are standard normal; integers are 0 or 1, so that they are in range as indices."""
    from eggjit.ir import DTYPES

    if unknown := [str(kind) for kind in types if kind.dtype not in DTYPES]:
        raise error("L003", f"cannot make up a value of {unknown[0]}", "pass real arguments, from Python")
    rng = np.random.default_rng(0)
    draw = lambda kind: rng.standard_normal(kind.shape) if kind.kind in "fc" else rng.integers(0, 2, kind.shape)
    return [np.asarray(draw(kind)).astype(DTYPES[kind.dtype]) for kind in types]
