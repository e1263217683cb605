"""Extraction from a file in the JSON format of egraph-serialize, plain or gzipped."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from eggjit.extract.graph import Graph, total_cost
from eggjit.extract.greedy import grounded
from eggjit.extract.search import extract

MAX_BYTES = 256 << 20  # after decompression
MAX_COST = 1e300  # sums stay finite
FORMAT = '{"nodes": {ID: {"eclass": CLASS, "children": [ID], "cost": NUMBER}}, "root_eclasses": [CLASS]}'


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


def load(path: str | Path) -> tuple[Graph, list[str], list[str]]:
    """A graph, with the names of its classes and of its nodes. Raises ValueError for a file that is not one."""
    try:
        return _convert(_read(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read(path: str | Path) -> Any:
    try:
        with open(path, "rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"holds more than {MAX_BYTES >> 20} MiB of JSON; serialize a smaller e-graph")
    try:
        return json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not UTF-8 JSON ({error}); expected {FORMAT}") from None


def _convert(document: Any) -> tuple[Graph, list[str], list[str]]:
    if not isinstance(document, dict) or not isinstance(nodes := document.get("nodes"), dict):
        raise ValueError(f'has no "nodes" object; expected {FORMAT}')
    classes: dict[str, int] = {}
    class_of = {}
    for name, node in nodes.items():
        if not isinstance(node, dict) or not isinstance(node.get("eclass"), str):
            raise ValueError(f'node {name!r} must be an object with a string "eclass"')
        class_of[name] = classes.setdefault(node["eclass"], len(classes))

    owner, children, costs, names = [], [], [], []
    for name, node in nodes.items():
        cost, subsumed = node.get("cost", 1), node.get("subsumed", False)
        if type(cost) not in (int, float) or not abs(cost) <= MAX_COST:
            raise ValueError(f"node {name!r} has cost {cost!r}; give a number within ±{MAX_COST}")
        if not isinstance(subsumed, bool):
            raise ValueError(f'node {name!r} has "subsumed": {subsumed!r}; give true or false')
        below = _resolve(node.get("children", []), class_of, f'"children" of node {name!r}', "node")
        if not subsumed:  # a subsumed node still names its class, but may not be chosen
            owner.append(class_of[name])
            children.append(below)
            costs.append(float(cost))
            names.append(name)
    roots = _resolve(document.get("root_eclasses", []), classes, '"root_eclasses"', "class")
    if not roots:
        raise ValueError('has no roots; list the classes to extract in "root_eclasses"')

    # A class whose nodes are all subsumed gets one that needs itself, which no selection can use.
    for eclass in sorted(set(classes.values()) - set(owner)):
        owner.append(eclass)
        children.append((eclass,))
        costs.append(0.0)
    graph, class_names = Graph(owner, children, costs, roots), list(classes)
    possible = grounded(graph)
    for root in roots:
        if not possible[root]:
            raise ValueError(
                f"no acyclic selection exists: every term of root {class_names[root]!r} has a cycle or a subsumed node"
            )
    return graph, class_names, names


def _resolve(names: Any, table: dict[str, int], place: str, kind: str) -> tuple[int, ...]:
    if not isinstance(names, list):
        raise ValueError(f"{place} must be a list of {kind} ids")
    try:
        return tuple([table[name] for name in names])
    except (KeyError, TypeError):
        unknown = next(name for name in names if not isinstance(name, str) or name not in table)
        raise ValueError(f"{place} has {unknown!r}, which names no {kind}") from None
