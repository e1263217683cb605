"""Compiles workloads for a described H100, with and without eggjit, and counts what comes out. It needs no GPU."""

import os
import re
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

import eggjit
from benchmarks.settings import Row, Settings, in_new_process
from benchmarks.workloads import WORKLOADS, Inputs
from eggjit.ir import lower

# Sizes that fill an H100, as multiples of those for a CPU.
SCALES = {
    "gravity": 8,
    "gaussian_kernel_matvec": 4,
    "nearest_centroid": 8,
    "sinkhorn": 8,
    "attention": 4,
    "attention_gradient": 8,
    "cross_entropy_gradient": 4,
    "layer_norm_gradient": 4,
    "row_statistics": 4,
    "mixture_likelihood_gradient": 32,
}
DTYPES = ("float32", "bfloat16")
LAUNCH = re.compile(r" (fusion|custom-call|copy)\(")


class Types(Inputs):
    """Arguments with no data."""

    def normal(self, *shape, std=1.0):
        return jax.ShapeDtypeStruct(shape, self.dtype)

    positive = normal

    def labels(self, count, classes):
        return jax.ShapeDtypeStruct((count,), np.int32)


def described_h100(dump: str) -> jax.sharding.Sharding:
    """XLA reads its flags when it starts, so this must come before any other use of JAX."""
    jax.config.update("jax_platforms", "cpu")
    os.environ["MOSAIC_GPU_DUMP_TO"] = dump
    if (cuda := Path(sysconfig.get_path("purelib"), "nvidia", "cu13")).joinpath("bin", "ptxas").exists():
        os.environ.update(PATH=f"{cuda}/bin:{os.environ['PATH']}", XLA_FLAGS=f"--xla_gpu_cuda_data_dir={cuda}")
    config = Path(__file__).with_name("h100.txtpb").read_text()
    devices = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=config).devices
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("x",)), jax.P())


def counted(function, args) -> dict[str, int]:
    """A loop's body counts once."""
    compiled = jax.jit(function).lower(*args).compile()
    scheduled = (part for part in compiled.as_text().split("\n\n") if not re.match(r"%?\S*(fused|wrapped|gemm)", part))
    launches = sum(len(LAUNCH.findall(part)) for part in scheduled)
    return {"kernels": launches, "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}


def row(name: str, dtype: str, sharding: jax.sharding.Sharding, dump: Path) -> Row:
    function, args = WORKLOADS[name].build(Types(SCALES.get(name, 8), dtype=dtype))
    program, report = eggjit.optimize(eggjit.trace(function)(*args), target="h100", tune=False)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    theirs, ours = counted(function, args), counted(lambda *xs: lower(program, jax.tree.leaves(xs)), args)
    logs = [path.read_text() for path in dump.glob("*.ptxas")]
    for path in dump.iterdir():
        path.unlink()
    numbers = lambda pattern: [int(n) for log in logs for n in re.findall(pattern, log)]
    return {
        "name": name,
        "family": WORKLOADS[name].family,
        "dtype": dtype,
        "baseline": theirs,
        "eggjit": ours,
        "generated": len(report.kernels),
        "registers": max(numbers(r"Used (\d+) registers"), default=0),
        "spilled_bytes": sum(numbers(r"(\d+) bytes spill stores")),
        "is_serialized": any("Potential Performance Loss" in log for log in logs),
        "notes": report.notes,
    }


def rows(names: list[str]) -> list[Row]:
    with tempfile.TemporaryDirectory() as dump:
        sharding = described_h100(dump)
        return [row(name, dtype, sharding, Path(dump)) for name in names for dtype in DTYPES]


def gpu_structure(settings: Settings) -> Iterator[Row]:
    names = [name for name in (WORKLOADS if settings.only else SCALES) if settings.wants(name, WORKLOADS[name].family)]
    yield from in_new_process(rows, names)
