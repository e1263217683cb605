"""Numbers as people read them."""

PREFIXES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}


def scaled(value: float, unit: str, prefixes: list[str]) -> str:
    rounded = float(f"{value:.3g}")
    prefix = next((p for p in reversed(prefixes) if rounded >= PREFIXES[p]), prefixes[0] if value else "")
    return f"{rounded / PREFIXES[prefix]:.3g} {prefix}{unit}".rstrip()


def duration(seconds: float) -> str:
    return scaled(seconds, "s", list(PREFIXES)[:4])


def amount(value: float, unit: str = "") -> str:
    return scaled(value, unit, list(PREFIXES)[3:])


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
