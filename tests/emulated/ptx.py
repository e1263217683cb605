"""Runs a kernel's PTX in NumPy, all threads at once, and checks that each access is aligned and inside its buffer.

It knows the instructions that kernels without tensor cores use. Approximate ones are exact here.
"""

import operator
import re

import ml_dtypes
import numpy as np

THREADS, WARP = 128, 32
BUFFER_SHIFT = 40  # a buffer's number is in the high bits of an address
SHARED_BYTES = 1 << 14
TYPES = {"f32": np.float32, "f64": np.float64, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "pred": np.uint8}
TYPES |= {f"{k}{n}": np.dtype(f"{'i' if k == 's' else 'u'}{n // 8}") for k in "sub" for n in (8, 16, 32, 64)}
PAIRS = {"bf16x2": "bf16", "f16x2": "f16"}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
COMPARISONS |= {"ne": lambda a, b: (a < b) | (a > b), "nan": lambda a, b: (a != a) | (b != b)}
COMPARISONS |= {"num": lambda a, b: (a == a) & (b == b)}
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
MAPS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": np.fmin, "max": np.fmax},
    **{"ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "rcp": lambda x: 1 / x},
    **dict.fromkeys(["fma", "mad"], lambda a, b, c: a * b + c),
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "copysign": lambda a, b: np.copysign(b, a),
}


def size_of(kind):
    return np.dtype(TYPES[kind]).itemsize


def from_bits(bits, kind):
    x = bits.astype(f"u{size_of(kind)}").view(TYPES[kind])
    return x.astype(np.float64) if "f" in kind else x


def to_bits(x, kind):
    return np.asarray(x).astype(TYPES[kind]).view(f"u{size_of(kind)}").astype(np.uint64)


def parsed(text):
    """Each instruction's guard, the parts of its name and its operands; and where each label is."""
    body = re.sub(r"//.*|\.loc\s.*", "", text[text.index("{", text.index(".entry")) : text.rindex("ret;") + 4])
    body += "".join(re.sub(r"//.*|\.loc\s.*", "", text[text.rindex("ret;") + 4 :]).split("\n}")[:1])
    code, labels = [], {}
    for statement in body.split(";"):
        labels |= dict.fromkeys(re.findall(r"(\$\w+):", statement), len(code))
        statement = re.sub(r"\$\w+:", "", statement).lstrip("{} \t\n")
        if statement and not statement.startswith("."):
            guard, name, rest = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
            code.append((guard, name.split("."), re.findall(r"\{[^}]*\}|[^,\s]+", rest)))
    return code, labels


class Machine:
    def __init__(self, buffers, blocks):
        self.buffers, self.thread = buffers, np.arange(blocks * THREADS)
        self.shared = np.full(blocks * SHARED_BYTES, 0xFF, np.uint8)
        self.registers = {"%tid.x": self.thread % THREADS, "%ctaid.x": self.thread // THREADS}

    def run(self, text):
        """The threads that are furthest behind go next. One that shuffles or syncs waits for its whole block."""
        (code, labels), at = parsed(text), np.zeros_like(self.thread)
        while (at < len(code)).any():
            for here in np.unique(at):
                assert here < len(code), "a block waits for threads that never come"
                (guard, name, operands), active = code[here], at == here
                if name[0] in ("shfl", "redux", "bar", "barrier"):
                    active = active.reshape(-1, THREADS).all(1).repeat(THREADS)
                if active.any():
                    break
            at[active] += 1
            self.active = active & (self.bits(guard, "pred") > 0) if guard else active
            if name[0] in ("bra", "ret"):
                at[self.active] = labels[operands[0]] if operands else len(code)
            elif name[0] not in ("bar", "barrier", "fence", "elect"):
                with np.errstate(all="ignore"):
                    self.put(operands[0], self.result(name, operands), name[-1])

    def bits(self, operand, kind):
        if operand[0] == "!":
            return 1 - self.bits(operand[1:], kind)
        if operand[0] == "{":
            parts = re.findall(r"[^{},\s]+", operand)
            width = 8 * size_of(kind) // len(parts)
            return sum(
                (self.bits(x, kind) & np.uint64(2**width - 1)) << np.uint64(width * k) for k, x in enumerate(parts)
            )
        if operand[0] == "%" or operand in self.registers:
            return self.registers.get(operand, self.thread * 0 + 0xBAD).astype(np.uint64)
        number = 0 if "shmem" in operand else int(re.sub("^0[fd]", "0x", operand).rstrip("U"), 0)
        return np.full(len(self.thread), number % (2 if kind == "pred" else 2**64), np.uint64)

    def put(self, operand, bits, kind):
        parts = re.findall(r"[^{},\s]+", operand.split("|")[0])
        if isinstance(bits, np.ndarray):
            width = 8 * size_of(kind) // len(parts) if parts[1:] else 64
            bits = [bits >> np.uint64(width * k) & np.uint64(2**width - 1) for k in range(len(parts))]
        for name, new in zip(parts, bits):
            self.registers[name] = np.where(self.active, new, self.registers.get(name, new))

    def result(self, name, operands):
        op, kind, sources = name[0], name[-1], operands[1:]
        values = lambda own=kind, xs=sources: [from_bits(self.bits(x, own), own) for x in xs]
        if op in ("ld", "st"):
            return self.access(name, operands)
        if op in ("mov", "cvta"):
            return self.bits(sources[0], kind)
        if op == "selp":
            return np.where(self.bits(sources[2], "pred"), *(self.bits(x, kind) for x in sources[:2]))
        if op == "shfl":
            lane, other = self.thread % WARP, values("s32")[1]
            return self.bits(sources[0], kind)[self.thread - lane + {"bfly": lane ^ other, "idx": other}[name[2]]]
        if op == "redux":
            (x, members), lanes = values(), np.arange(WARP)
            is_member = members[:, None] >> lanes & 1 > 0
            warp = x.reshape(-1, WARP).repeat(WARP, 0)
            fold = {"add": np.sum, "min": np.min, "max": np.max}[name[2]]
            return to_bits(fold(np.where(is_member, warp, 0 if name[2] == "add" else x[:, None]), 1), kind)
        if op == "cvt":
            return self.converted(name, values())
        if kind in PAIRS:
            halves = [[from_bits(self.bits(x, "b32") >> np.uint64(k), PAIRS[kind]) for x in sources] for k in (0, 16)]
            low, high = (computed([*name[:-1], PAIRS[kind]], half) for half in halves)
            return [low, high] if op == "setp" else low | high << np.uint64(16)
        if "wide" in name or "hi" in name:
            wide = f"{kind[0]}64"
            product = MAPS[op](*(x.astype(TYPES[wide]) for x in values(xs=sources[:2])), *values(wide, sources[2:]))
            return to_bits(product >> 8 * size_of(kind) * ("hi" in name), wide)
        return computed(name, values())

    def converted(self, name, xs):
        kind = name[-2]
        if kind in PAIRS:
            return to_bits(xs[1], PAIRS[kind]) | to_bits(xs[0], PAIRS[kind]) << np.uint64(16)
        x = ROUNDINGS.get(name[1], lambda x: x)(xs[0])
        if "f" in name[-1] and "f" not in kind:
            x = np.clip(np.nan_to_num(x), np.iinfo(TYPES[kind]).min, np.iinfo(TYPES[kind]).max)
        return to_bits(np.clip(np.nan_to_num(x), 0, 1) if "sat" in name else x, kind)

    def access(self, name, operands):
        (place, data), kind = operands if name[0] == "st" else operands[::-1], name[-1]
        if name[1].startswith("param"):
            return np.full(len(self.thread), int(re.search(r"(\d+)]", place)[1]) + 1 << BUFFER_SHIFT, np.uint64)
        base, _, offset = place.strip("[]").partition("+")
        addresses, size = self.bits(base, "b64").astype(np.int64) + int(offset or 0), size_of(kind)
        parts = re.findall(r"[^{},\s]+", data)
        loaded = np.zeros((len(parts) * (name[0] == "ld"), len(self.thread)), np.uint64)
        for number in np.unique(addresses[self.active] >> BUFFER_SHIFT):
            own = self.active & (addresses >> BUFFER_SHIFT == number)
            if name[1].startswith("shared"):
                memory, address = self.shared, addresses[own] + self.thread[own] // THREADS * SHARED_BYTES
            else:
                memory, address = self.buffers[number - 1].reshape(-1), addresses[own] - (number << BUFFER_SHIFT)
            assert not (address % (size * len(parts))).any(), f"{name} is not aligned"
            assert address.max() + size * len(parts) <= memory.nbytes, f"{name} is outside its buffer"
            words = memory.view(np.uint8)[: memory.nbytes // size * size].view(f"u{size}")
            for k, part in enumerate(parts):
                if name[0] == "st":
                    words[address // size + k] = self.bits(part, kind)[own]
                else:
                    loaded[k, own] = words[address // size + k].view(f"{'i' if kind[0] == 's' else 'u'}{size}")
        return list(loaded)


def computed(name, xs):
    op, kind = name[0], name[-1]
    if op == "setp":
        is_unordered = name[1] not in COMPARISONS
        answer = COMPARISONS[name[1][:2] if is_unordered else name[1]](*xs) | (is_unordered & COMPARISONS["nan"](*xs))
        return answer.astype(np.uint64)
    if op in ("shl", "shr"):
        count = np.minimum(xs[1].view(f"u{size_of(kind)}"), 64).astype(xs[0].dtype)
        return to_bits(xs[0] << count if op == "shl" else xs[0] >> count, kind)
    if op == "bfe":
        return to_bits(xs[0] << 8 * size_of(kind) - xs[1] - xs[2] >> 8 * size_of(kind) - xs[2], kind)
    if op == "prmt":
        both = xs[0].astype(np.uint64) | xs[1].astype(np.uint64) << np.uint64(32)
        return sum((both >> 8 * (xs[2] >> 4 * k & 7) & 255) << 8 * k for k in range(4))
    function = {"min": np.minimum, "max": np.maximum}[op] if "NaN" in name else MAPS[op]
    result = function(*xs)
    if op in ("min", "max") and "f" in kind:  # -0 is less than 0
        is_first = np.signbit(xs[0]) == (op == "min")
        result = np.where(xs[0] == xs[1], np.where(is_first, xs[0], xs[1]), result)
    if "rm" in name:  # rounded down
        nearest = result.astype(np.float32)
        result = np.where(nearest > result, np.nextafter(nearest, np.float32(-np.inf)), nearest)
    return to_bits(result & 1 if kind == "pred" else result, kind)
