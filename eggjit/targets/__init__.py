"""Target profiles: what the cost model knows of a machine. docs/targets.md describes the TOML format."""

import dataclasses
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from eggjit.diagnostics import Place, error, read_text, suggest

SHIPPED_RULES = Path(__file__).parent.parent / "rules"
SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


class Space(NamedTuple):
    name: str
    bytes: float  # for each core
    bandwidth: float  # bytes a second, for all cores together
    unit: str = ""  # the execution unit that it belongs to
    align: int = 1  # bytes
    granule: int = 1  # the last two sides of a tile here are multiples of this


@dataclass(frozen=True)
class Target:
    name: str
    platform: str  # JAX's name for it
    rules: str  # the file that places values in its spaces
    cores: float
    launch: float  # seconds to start an op
    map_rate: float  # simple float32 operations a second, in a generated kernel
    xla_map_rate: float  # the same in XLA's own loops
    matmul_rate: float  # float32 flops a second, in XLA's library
    half_matmul_rate: float  # the same for 16-bit floats
    xla_fuses_reductions: bool  # whether XLA computes a reduction's operand without storing it
    spaces: tuple[Space, ...]  # main memory first, then from far to near
    back_end: str = "auto"  # a registered name; or the platform's own; or "none", to plan and emit no code

    @property
    def only_plans(self) -> bool:
        return self.back_end == "none"

    def space(self, name: str) -> Space | None:
        return next((space for space in self.spaces if space.name == name), None)

    def traffic(self, size: float) -> float:
        """Seconds to read or write an array of `size` bytes that passes between ops."""
        cache = self.space("last_level")
        return size / (cache if cache and size <= cache.bytes * self.cores else self.spaces[0]).bandwidth


def target_at_hand(platform: str | None = None) -> str:
    """The shipped profile nearest to a platform. One with no back end borrows the GPU's costs, for algebra alone."""
    if (platform or jax.default_backend()) == "cpu":
        return "cpu"
    return "h200" if "H200" in jax.local_devices()[0].device_kind else "h100"


def load_target(target: "str | Path | Target") -> Target:
    """A shipped or registered profile by name, or a TOML file."""
    if isinstance(target, Target):
        return target
    if target not in SHIPPED and Path(target).suffix != ".toml":
        registered = {entry.name: entry for entry in metadata.entry_points(group="eggjit.targets")}
        if target in registered:
            return dataclasses.replace(load_target(registered[str(target)].load()), name=str(target))
        names = [*SHIPPED, *registered]
        fix = suggest(str(target), names, f"name one of {', '.join(names)}, or a .toml file")
        raise error("T001", f"there is no target `{target}`", fix)
    path = SHIPPED.get(str(target), Path(target))
    return parse_target(read_text(path), path)


@lru_cache(maxsize=32)
def parse_target(text: str, path: Path) -> Target:
    refuse = lambda message: error("T002", message, "see docs/targets.md", Place(str(path), 1))
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as problem:
        raise refuse(f"this is not TOML: {problem}") from None

    def checked(found: Any, fields: dict[str, Any], optional: Collection[str], where: str) -> dict[str, Any]:
        if not isinstance(found, dict) or not fields.keys() - optional <= found.keys() <= fields.keys():
            needed = ", ".join(key for key in fields if key not in optional)
            raise refuse(f"{where} needs exactly the keys {needed}, and may have {', '.join(optional)}")
        for key, value in found.items():
            kinds, is_number = {float: (int, float)}.get(fields[key], (fields[key],)), fields[key] in (int, float)
            if type(value) not in kinds or value == {} or (is_number and not value > 0):
                name = {float: "positive number", int: "positive integer"}.get(fields[key], fields[key].__name__)
                raise refuse(f"`{key}` must be a {name}")
        return found

    fields = {field.name: field.type for field in dataclasses.fields(Target)[1:]} | {"spaces": dict}
    table = checked(table, fields, ["back_end"], "a profile")
    limits = dict(list(Space.__annotations__.items())[1:])
    spaces = tuple(
        Space(name, **checked(row, limits, Space._field_defaults, f"[spaces.{name}]"))
        for name, row in table["spaces"].items()
    )
    if not (table["platform"].isidentifier() and table.get("back_end", "auto").isidentifier()):
        raise refuse("`platform` and `back_end` must be names")
    if table["platform"] != (spelt := table["platform"].lower()) or spelt == "gpu":
        raise refuse(f"`platform` must be JAX's name for it, which is `{'cuda' if spelt == 'gpu' else spelt}`")
    beside, shipped = (folder / table["rules"] for folder in (path.parent, SHIPPED_RULES))
    rules = shipped if shipped.is_file() and not beside.is_file() else beside
    table |= {"spaces": spaces, "rules": str(rules)}
    return Target(path.stem, **table)
