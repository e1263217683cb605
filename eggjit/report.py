"""What the optimizer did to one program, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eggjit.egraph import Tally
from eggjit.extract.cost import Estimate

# A form is worth running if its estimate is under one of these: a share of the time as written, less some seconds.
WORTHWHILE = (0.87, 30e-6), (0.5, 4e-6)


class Timing(NamedTuple):
    name: str
    ms: float


class KernelReport(NamedTuple):
    unit: str
    moves: tuple[tuple[str, str], ...]
    ops: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: dict[str, int]
    estimate: Estimate
    facts: Any
    buffers: tuple[Any, ...] = ()  # where a target only plans; otherwise its back end lays them out


@dataclass
class Report:
    target: str
    numerics: str
    rules: dict[str, Tally] = field(default_factory=dict)  # each rule that matched
    rules_used: list[str] = field(default_factory=list)  # those behind the chosen form
    used_own_rules: bool = False  # whether one of those is the user's
    passes: list[Timing] = field(default_factory=list)
    kernels: list[KernelReport] = field(default_factory=list)
    before: Estimate = field(default_factory=Estimate)
    after: Estimate = field(default_factory=Estimate)
    egraph_nodes: int = 0
    notes: list[str] = field(default_factory=list)  # spent budgets, and regions that a back end refused
    tags: dict[str, list[int]] = field(default_factory=dict)  # the positions of each tag's nodes
    cached: bool = False

    @property
    def rules_fired(self) -> dict[str, int]:
        return {name: tally.fired for name, tally in self.rules.items() if tally.fired}

    @property
    def is_worthwhile(self) -> bool:
        """Whether `jit` should run the result. The cost model cannot tell a small gain from a loss."""
        is_quicker = any(self.after.seconds < share * self.before.seconds - less for share, less in WORTHWHILE)
        return bool(self.kernels) or self.used_own_rules or is_quicker

    def note(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def count(self, tallies: dict[str, Tally]) -> None:
        for name, new in tallies.items():
            old = self.rules.get(name, Tally())
            self.rules[name] = Tally(**{key: vars(old)[key] + value for key, value in vars(new).items()})

    def to_dict(self) -> dict[str, Any]:
        return plain({"rules_fired": self.rules_fired, **vars(self)})


def plain(value: Any) -> Any:
    """`value` in JSON's types."""
    if isinstance(value, Tally):
        return plain(vars(value))
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value
