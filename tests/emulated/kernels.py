"""Compiles kernels for a described H100, runs their PTX on the CPU, and checks the results.

    python tests/emulated/kernels.py CASE:DTYPE:LENGTH:SCHEDULES ... maps:DTYPE ... wgmma_layout:DTYPE:LENGTH ...

It needs a process of its own, since XLA reads its flags once.
"""

import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path += [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from ptx import Machine

from benchmarks.gpu_structure import described_h100


def buffer_order(log):
    """For each parameter of the PTX, its place among the operands and results."""
    host = log[: log.rindex("gpu.launch_func")]
    source = lambda name, op: re.findall(rf"{name} = llvm\.{op} (%\w+)(?:\[(\d+)\])?", host)[-1:] or [(name, 0)]
    for name in re.findall(r"(%\w+) : !llvm.ptr", log[len(host) :].split("\n")[0].split("args(")[1]):
        pointer = source(name, "load")[0][0]
        yield int(source(pointer, "getelementptr")[0][1]) if pointer[1:].isdigit() else 0


def emulated(dump, sharding, real):
    def kernel(body, *, out_type, grid, **options):
        def call(*args):
            for path in dump.iterdir():
                path.unlink()
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in args]
            jax.jit(real(body, out_type=out_type, grid=grid, **options)).lower(*types).compile()
            (text,), (log,) = ([path.read_text() for path in dump.glob(glob)] for glob in ("*.ptx", "*.log"))
            results = [
                np.full(t.size * t.dtype.itemsize, 0xFF, np.uint8).view(t.dtype).reshape(t.shape) for t in out_type
            ]
            buffers = [*map(np.array, args), *results]
            Machine([buffers[k] for k in buffer_order(log)], *grid).run(text)
            return results

        return call

    return kernel


def main(cases):
    with tempfile.TemporaryDirectory() as dump:
        sharding = described_h100(dump)
        import test_gpu as tests  # it starts JAX

        plgpu.kernel = emulated(Path(dump), sharding, plgpu.kernel)
        tests.run = lambda kernel, schedule, args: tests.gpu.call(kernel, schedule.settings, args)
        tests.HAS_GPU = True
        tests.MAPS = {name: row for name, row in tests.MAPS.items() if name not in ("sin", "cos", "tan")}  # stack users
        for name, dtype, *numbers in (text.split(":") for text in cases):
            if name == "maps":
                tests.test_every_elementwise_op(dtype, False)
            elif name == "wgmma_layout":
                body, kernel, args = tests.case("softmax", dtype, *map(int, numbers))
                with mock.patch.object(tests.gpu, "is_valid", lambda *_: True):
                    results = tests.gpu.call(kernel, dict(rows=64, columns=32, stages=2), args)
                tests.assert_close(results, tests.evaluate(body, args), tests.TOLERANCE[dtype])
            else:
                tests.check(*tests.case(name, dtype, int(numbers[0])), count=int(numbers[1]))
            print(name, dtype, "is right", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
