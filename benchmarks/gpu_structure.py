"""Compiles workloads for a described H100, with and without eggjit, and counts what comes out. It needs no GPU.

    python -m benchmarks.gpu_structure [NAME ...] [--dtype bfloat16] [--json]

It needs JAX's CUDA plugin and nvcc: `pip install jax-cuda13-plugin==JAX_VERSION nvidia-cuda-nvcc`.
"""

import argparse
import json
import os
import re
import sysconfig
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

import eggjit
from benchmarks.tables import header, line, mb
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


def row(name: str, dtype: str, kernels: str, sharding: jax.sharding.Sharding, dump: Path) -> dict:
    function, args = WORKLOADS[name].build(Types(SCALES.get(name, 8), dtype=dtype))
    program, report = eggjit.optimize(eggjit.trace(function)(*args), target="h100", kernels=kernels, tune=False)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    theirs, ours = counted(function, args), counted(lambda *xs: lower(program, jax.tree.leaves(xs)), args)
    logs = [path.read_text() for path in dump.glob("*.ptxas")]
    for path in dump.iterdir():
        path.unlink()
    numbers = lambda pattern: [int(n) for log in logs for n in re.findall(pattern, log)]
    return {
        "name": name,
        "dtype": dtype,
        "jax": theirs,
        "eggjit": ours,
        "generated": len(report.kernels),
        "registers": max(numbers(r"Used (\d+) registers"), default=0),
        "spilled_bytes": sum(numbers(r"(\d+) bytes spill stores")),
        "is_serialized": any("Potential Performance Loss" in log for log in logs),
        "notes": report.notes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--dtype", choices=DTYPES)
    parser.add_argument("--kernels", choices=("auto", "always"), default="auto")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if not options.json:
        print(header("Program", "Type", "Kernels", "Temporaries, MB", "Registers", "Spilled bytes"))
    with tempfile.TemporaryDirectory() as dump:
        sharding = described_h100(dump)
        for name in options.names or SCALES:
            for dtype in [options.dtype] if options.dtype else DTYPES:
                own = row(name, dtype, options.kernels, sharding, Path(dump))
                both = lambda key, show, own=own: f"{show(own['jax'][key])} → {show(own['eggjit'][key])}"
                cells = both("kernels", str), both("temporary_bytes", mb), own["registers"], own["spilled_bytes"]
                print(json.dumps(own) if options.json else line(f"`{name}`", dtype, *cells), flush=True)


if __name__ == "__main__":
    main()
