"""Extraction from a file in the JSON format of egraph-serialize, plain or gzipped."""

import gzip
import json
import reprlib
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from eggjit.diagnostics import EggjitError, Place, error, file_errors
from eggjit.extract.graph import Graph, total_cost
from eggjit.extract.greedy import grounded
from eggjit.extract.search import extract

MAX_BYTES = 256 << 20  # after decompression
MAX_COST = 1e300  # sums stay finite
FORMAT = '{"nodes": {ID: {"eclass": CLASS, "children": [ID], "cost": NUMBER}}, "root_eclasses": [CLASS]}'

# Names and values come from the file: keep them short, and their control characters escaped.
_shortener = reprlib.Repr()
_shortener.maxstring = 80
_show = _shortener.repr


class Named(NamedTuple):
    graph: Graph
    classes: list[str]
    nodes: list[str]


def extract_file(path: str | Path, exact: bool = False, seconds: float = 10) -> dict[str, Any]:
    """{"cost", "choices": {class: node}} in the file's own names, and "gap" if `exact`."""
    graph, class_names, node_names = load(path)
    extra = {}
    if exact:
        from eggjit.extract.exact import extract_exact  # HiGHS is slow to import

        choices, _, extra["gap"] = extract_exact(graph, seconds)
    else:
        choices = extract(graph)
    named = {class_names[eclass]: node_names[node] for eclass, node in sorted(choices.items())}
    return {"cost": total_cost(graph, choices), "choices": named, **extra}


def load(path: str | Path) -> Named:
    """The graph in a file, checked to have a selection, with the names of its classes and nodes."""
    document = _parse(_read(path), path)

    def malformed(message: str, fix: str) -> EggjitError:
        return error("X002", f"{path}: {message}", fix)

    def resolve(names: Any, table: dict[str, int], kind: str, node: str | None = None) -> tuple[int, ...]:
        if isinstance(names, list) and all(isinstance(name, str) and name in table for name in names):
            return tuple([table[name] for name in names])
        field = '"root_eclasses"' if node is None else f'"children" of node {_show(node)}'
        if not isinstance(names, list):
            raise malformed(f"{field} is {_show(names)}", f"give a list of {kind} ids")
        unknown = next(name for name in names if not isinstance(name, str) or name not in table)
        raise malformed(f"{field} has {_show(unknown)}, which names no {kind}", f"give {kind} ids, as strings")

    if not isinstance(document, dict) or not isinstance(nodes := document.get("nodes"), dict):
        raise malformed('there is no "nodes" object', f"write {FORMAT}")
    classes: dict[str, int] = {}
    class_of = {}
    for name, node in nodes.items():
        if not isinstance(node, dict) or not isinstance(node.get("eclass"), str):
            raise malformed(f"node {_show(name)} has no class", 'make it an object with a string "eclass"')
        class_of[name] = classes.setdefault(node["eclass"], len(classes))

    owner, children, costs = [], [], []
    for name, node in nodes.items():
        cost, subsumed = node.get("cost", 1), node.get("subsumed", False)
        if type(cost) not in (int, float) or not abs(cost) <= MAX_COST:
            raise malformed(f"node {_show(name)} has cost {_show(cost)}", f"give a number within ±{MAX_COST}")
        if not isinstance(subsumed, bool):
            raise malformed(f'node {_show(name)} has "subsumed": {_show(subsumed)}', "give true or false")
        below = resolve(node.get("children", []), class_of, "node", name)
        owner.append(class_of[name])
        # A subsumed node still names its class, but may not be chosen: no selection has a node that needs itself.
        children.append((class_of[name],) if subsumed else below)
        costs.append(float(cost))
    roots = resolve(document.get("root_eclasses", []), classes, "class")
    if not roots:
        raise error("X003", f"{path} has no roots", 'list the classes to extract in "root_eclasses"')

    named = Named(Graph(owner, children, costs, roots), list(classes), list(nodes))
    possible = grounded(named.graph)
    for root in roots:
        if root not in possible:
            message = f"{path}: every term of root {_show(named.classes[root])} has a cycle or a subsumed node"
            raise error("X004", message, "serialize the whole e-graph, leaves included")
    return named


def _read(path: str | Path) -> bytes:
    with file_errors("read", path), open(path, "rb") as file:
        try:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(MAX_BYTES + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as problem:
            raise error("F001", f"cannot decompress {path}: {problem}", "copy or compress the file again") from None
    if len(data) > MAX_BYTES:
        raise error("F003", f"{path} holds over {MAX_BYTES >> 20} MiB of JSON", "serialize a smaller e-graph")
    return data


def _parse(data: bytes, path: str | Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):  # or a node would silently replace another
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f"the key {_show(key)} is repeated")
        return found

    try:
        return json.loads(data, object_pairs_hook=unique)  # it reads UTF-8, -16 and -32, with or without a BOM
    except UnicodeDecodeError:
        raise error("F002", f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except json.JSONDecodeError as problem:
        place = Place(str(path), problem.lineno, problem.colno - 1)
        fix = f"write one JSON object, with no comments, trailing commas or text around it: {FORMAT}"
        raise error("X001", f"not JSON: {problem.msg}", fix, place) from None
    except (ValueError, RecursionError) as problem:
        raise error("X001", f"{path} is not usable JSON: {problem}", f"write {FORMAT}") from None
