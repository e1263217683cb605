"""What a rule sees of a program or an e-graph: values, the nodes that make them, and a way to add more."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from eggjit.ir import Builder, Node, Program, Type

if TYPE_CHECKING:
    from eggjit.rules.facts import Facts


class Terms(Protocol):
    facts: "Facts"
    nodes: list[Node]  # a value goes by the first that made it

    def find(self, value: int) -> int: ...

    def type(self, value: int) -> Type: ...

    def members(self, value: int) -> Iterable[Node]:
        """The ways to compute a value."""

    def uses(self, value: int) -> int: ...

    def add(self, op: str, args: Sequence[int], *attrs: Any) -> int: ...


class Term:
    """What a variable in an operand's place is bound to."""

    __slots__ = ("graph", "id", "type")

    def __init__(self, graph: Terms, value: int):
        self.graph, self.id, self.type = graph, value, graph.type(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.graph.find(self.id) == self.graph.find(other.id)

    def __repr__(self) -> str:
        return str(self.type)


class Member(NamedTuple):
    """What a family's name is bound to: an op, and the attributes that it matched with."""

    op: str
    attrs: tuple[Any, ...]


class ProgramTerms(Builder):
    """A program, as a graph with one node for each value."""

    def __init__(self, program: Program, facts: "Facts"):
        super().__init__()
        self.nodes, self.facts = list(program.nodes), facts
        self.inputs, self.effects = list(range(len(program.input_types))), list(program.effects)
        self.counts = Counter([*program.outputs, *(arg for node in program.nodes for arg in set(node.args))])

    def find(self, value: int) -> int:
        return value

    def members(self, value: int) -> Iterable[Node]:
        return (self.nodes[value],)

    def uses(self, value: int) -> int:
        return self.counts[value] or 1
