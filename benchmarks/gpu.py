"""On a Hopper GPU: runs the GPU tests, then times the fusion family beside jax.jit, torch.compile and cuDNN.

python -m benchmarks.gpu [NAME ...] [--dtype bfloat16] [--no-tests] [--no-torch]
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share the GPU

import jax
import jax.numpy as jnp

import eggjit
from benchmarks.gpu_structure import DTYPES, SCALES
from benchmarks.tables import header, line, ms, times
from benchmarks.workloads import WORKLOADS, Inputs, causal_attention
from eggjit.timing import agrees, interleaved, seconds

ROOT = Path(__file__).parent.parent
ROUNDS = 8
ATTENTION_SHAPES = [(32, 4096, 64), (16, 4096, 128)]  # heads, tokens and width


def torch_timer(name, args):
    import torch

    from benchmarks import torch_peer

    torch.set_float32_matmul_precision("high")  # TF32, as in XLA
    timer = partial(seconds, torch_peer.compiled(name), [torch_peer.tensors(args)])
    timer()
    torch.cuda.empty_cache()
    return timer


def medians(timers):
    return list(map(statistics.median, interleaved(timers, ROUNDS)))


def workload_row(name, dtype, has_torch, gpu):
    """Only one process at a time tunes, times or judges. Until then they prepare side by side."""
    function, args = WORKLOADS[name].build(Inputs(SCALES[name], dtype=dtype))
    theirs, ours = jax.jit(function), eggjit.jit(lambda *xs: function(*xs))
    peers = [torch_timer(name, args)] if has_torch else []
    jax.block_until_ready(theirs(*args))
    eggjit.optimize(eggjit.trace(function)(*args), target=None, tune=False)
    gpu.ready.wait()
    with gpu.lock:
        first = seconds(ours, [args])
        found = medians([partial(seconds, f, [args]) for f in (theirs, ours)] + peers)
        is_right = agrees(ours(*args), function, args)
    return dict(zip(("jax", "eggjit", "torch"), found), name=name, dtype=dtype, first=first, is_right=is_right)


def attention_rows():
    """cuDNN has tokens before heads. Each side gets its arguments as it likes them."""
    fused = lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn")
    gradient = lambda f: jax.grad(lambda q, k, v, c: (f(q, k, v) * c).sum(), (0, 1, 2))
    for shape in ATTENTION_SHAPES:
        args = [jax.random.normal(jax.random.key(k), shape, jnp.bfloat16) for k in range(4)]
        turned = [x.swapaxes(0, 1)[None] for x in args]
        for label, change, count in (("forward", lambda f: f, 3), ("gradient", gradient, 4)):
            pairs = (jax.jit(change(fused)), turned), (eggjit.jit(change(causal_attention)), args)
            theirs, ours = medians([partial(seconds, f, [own[:count]]) for f, own in pairs])
            yield line(" x ".join(map(str, shape)), label, ms(theirs), ms(ours), f"{theirs / ours:.2f}")


def run_tests() -> int:
    workers = ["-n", str(min(os.cpu_count() or 1, 16))] if importlib.util.find_spec("xdist") else []
    files = ["tests/test_gpu.py", "tests/test_gpu_programs.py", "tests/test_tuning.py"]
    return subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, *files], cwd=ROOT).returncode


def run_workloads(names, dtype, has_torch) -> bool:
    context, rows = multiprocessing.get_context("spawn"), []
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        gpu = argparse.Namespace(lock=manager.Lock(), ready=manager.Barrier(len(names), timeout=300))
        for row in pool.map(partial(workload_row, dtype=dtype, has_torch=has_torch, gpu=gpu), names):
            rows.append(row)
            peer = (ms(row["torch"]), times(row["torch"] / row["eggjit"])) if has_torch else ("", "")
            speed_up = times(row["jax"] / row["eggjit"]) + ("" if row["is_right"] else " WRONG")
            cells = ms(row["eggjit"]), ms(row["jax"]), speed_up, *peer, f"{row['first']:.1f}"
            print(line(f"`{row['name']}`", dtype, *cells), flush=True)
    mean = lambda key: times(statistics.geometric_mean(row[key] / row["eggjit"] for row in rows))
    print(line("Geometric mean", dtype, "", "", mean("jax"), "", mean("torch") if has_torch else "", ""), flush=True)
    return all(row["is_right"] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--dtype", choices=DTYPES)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-torch", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - SCALES.keys():
        parser.error(f"not in the fusion family: {', '.join(sorted(unknown))}")
    if jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU; `python -m benchmarks gpu_structure` needs none")
    os.environ["EGGJIT_CACHE_MB"] = "0"
    is_right = options.no_tests or not run_tests()
    has_torch = not options.no_torch and bool(importlib.util.find_spec("torch"))
    print(f"\n{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    titles = "eggjit, ms", "`jax.jit`, ms", "Speed-up", "`torch.compile`, ms", "Speed-up", "First call, s"
    print(header("Program", "Type", *titles), flush=True)
    for dtype in [options.dtype] if options.dtype else DTYPES:
        is_right &= run_workloads(options.names or list(SCALES), dtype, has_torch)
    if not options.names or "attention" in options.names:
        print("\n" + header("Causal attention, bfloat16", "Pass", "cuDNN, ms", "eggjit, ms", "Share of cuDNN's speed"))
        try:
            for row in attention_rows():
                print(row, flush=True)
        except (RuntimeError, NotImplementedError) as problem:
            print(f"attention beside cuDNN did not run: {problem}", file=sys.stderr)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
