"""Programs in files, with their constants. docs/program-files.md describes the format."""

import hashlib
import json
import os
import struct
import uuid
from pathlib import Path
from typing import Any

import jax

from eggjit import lower, storage, transforms  # noqa: F401  (a file may hold kernels and checkpoints)
from eggjit.diagnostics import EggjitError, error, file_errors
from eggjit.ir import IllTyped, Program, foreign
from eggjit.signature import Static, equations, ops_as_origin, origin_of, source_jaxpr, with_origin
from eggjit.validation import validate

MAGIC = b"\x89eggjit\n"
VERSION = 1
HEADER = struct.Struct("<8sIQ32s")  # the magic, the version, the body's length, and its SHA-256
MAX_BYTES = 256 << 20
# Importing drops what these say about derivatives.
OWN_DERIVATIVES = ("custom_jvp", "custom_vjp", "custom_linear_solve", "stop_gradient")
LOST_DERIVATIVES = (
    "this program had custom derivatives or a stop_gradient, which its file does not hold",
    "save its pullback or pushforward instead",
)
CONTAINERS = {"tuple": tuple, "list": list}
SAVE_AGAIN = "copy or save the file again"
# What decoding raises on a body that has the right checksum and was not written by `save`.
MALFORMED = IllTyped, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


class NotPlain(Exception):
    """A pytree holds a class of the user's."""


def save(program: Program, path: str | os.PathLike[str]) -> None:
    """Writes the whole file or leaves the old one. The same program gives the same bytes."""
    validate(program, strict=True)
    if foreign.holds_host(program):
        fix = "pass PRNG keys as arguments, and keep callbacks outside the program"
        raise error("S001", "the program holds a Python object, which no file can", fix)
    content = {"program": storage.encoded(program), "trees": trees_of(program), "derivable": is_derivable(program)}
    body = json.dumps(content, separators=(",", ":")).encode()
    check_size(len(body), "the program")
    partial = Path(f"{path}.{uuid.uuid4().hex[:8]}")
    with file_errors("write", path):
        try:
            partial.write_bytes(HEADER.pack(MAGIC, VERSION, len(body), hashlib.sha256(body).digest()) + body)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Program:
    """Checks the file, and then the program in it. Nothing in a file is run."""
    body = checked_body(path)
    try:
        content = json.loads(body)
        program = storage.decoded(content["program"])
        if not isinstance(program, Program):
            raise TypeError("there is no program")
        validate(program, strict=True)
        trees: list[Any] = [jax.tree.structure(tree_from(tree)) for tree in content["trees"]]
        counts = [tree.num_leaves for tree in trees]
        if counts != [len(program.input_types), len(program.outputs)] or len(trees[0].children()) != 2:
            raise ValueError("its arguments and results do not fit its nodes")
        refusal = None if content["derivable"] is True else LOST_DERIVATIVES
    except MALFORMED as problem:
        reason = problem.diagnostics[0].message if isinstance(problem, EggjitError) else problem
        is_unknown_op = isinstance(problem, KeyError) and problem.args[0] not in ("program", "trees", "derivable")
        reason = f"there is no op or dtype {problem}" if is_unknown_op else reason
        fix = "define its custom ops first, and use the version of JAX that saved it"
        raise error("S006", f"{path} holds no valid program: {reason!s:.300}", fix) from None
    return with_origin(program, ops_as_origin(program, refusal)._replace(in_tree=trees[0], out_tree=trees[1]))


def checked_body(path: str | os.PathLike[str]) -> bytes:
    with file_errors("read", path), open(path, "rb") as file:
        header = file.read(HEADER.size)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise error("S002", f"{path} is not a saved program", "read a program's text with eggjit.parse")
        if len(header) < HEADER.size:
            raise error("S004", f"{path} is truncated, within its header", SAVE_AGAIN)
        _, version, length, digest = HEADER.unpack(header)
        if version != VERSION:
            fix = "upgrade eggjit" if version > VERSION else SAVE_AGAIN
            raise error("S003", f"{path} has format version {version}, and this eggjit reads {VERSION}", fix)
        check_size(length, str(path))
        body = file.read(length + 1)
    if len(body) < length:
        raise error("S004", f"{path} is truncated: it has {len(body):,} of {length:,} bytes", SAVE_AGAIN)
    if len(body) > length or hashlib.sha256(body).digest() != digest:
        raise error("S004", f"{path} was altered: its checksum does not match", SAVE_AGAIN)
    return body


def check_size(length: int, what: str) -> None:
    if length > MAX_BYTES:
        message = f"{what} takes {length:,} bytes, and the limit is {MAX_BYTES:,}"
        raise error("S005", message, "pass large arrays as arguments")


def is_derivable(program: Program) -> bool:
    """Whether its ops alone give the derivatives that its source does."""
    found = equations(source_jaxpr(program)) if program.origin else ()
    return not any(equation.primitive.name.startswith(OWN_DERIVATIVES) for equation in found)


def trees_of(program: Program) -> list[Any]:
    """How arguments and results nest. A side that holds a class of the user's becomes flat."""
    found, source, plain = [], origin_of(program), ops_as_origin(program)
    for own, flat in ((source.in_tree, plain.in_tree), (source.out_tree, plain.out_tree)):
        try:
            found.append(tree_as_json(own.unflatten([0] * own.num_leaves)))
        except NotPlain:
            found.append(tree_as_json(flat.unflatten([0] * flat.num_leaves)))
    return found


def is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def tree_as_json(tree: Any) -> Any:
    if type(tree) in CONTAINERS.values():
        return {type(tree).__name__: list(map(tree_as_json, tree))}
    if type(tree) is dict and all(map(is_scalar, tree)):
        return {"dict": [[key, tree_as_json(item)] for key, item in tree.items()]}
    if isinstance(tree, Static) and is_scalar(tree.value):
        return {"static": tree.value}
    if not is_scalar(tree):
        raise NotPlain
    return tree


def tree_from(data: Any) -> Any:
    match data:
        case {"tuple": items} | {"list": items}:
            return CONTAINERS[next(iter(data))](map(tree_from, items))
        case {"dict": pairs}:
            return {key: tree_from(item) for key, item in pairs}
        case {"static": value} if is_scalar(value):
            return Static(value)
        case None | 0:
            return data
    raise ValueError(f"{data!r:.60} is not a pytree")
