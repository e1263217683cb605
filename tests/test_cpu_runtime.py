"""The builder's control flow, and launching kernels on XLA's thread pool and on pools that misbehave."""

import ctypes
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eggjit.lower.cpu import runtime
from eggjit.lower.cpu.builder import Builder, Vector
from eggjit.lower.cpu.elementwise import apply
from eggjit.lower.cpu.runtime import assembly, launch, run_directly, runtime_source


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def element(b, buffer, index="0", llvm_type="i32"):
    start = b.assign("load ptr, ptr " + b.assign(f"getelementptr ptr, ptr %buffers, i64 {buffer}"))
    return b.assign(f"getelementptr {llvm_type}, ptr {start}, i64 {index}")


def scaling(factor):
    """out[task] = factor * x[task], by adding in the scratch, so that two workers sharing one get it wrong."""
    b = Builder()
    b.emit("store volatile i32 0, ptr %scratch")
    x = b.assign(f"load i32, ptr {element(b, 0, '%task')}")
    with b.loop(0, factor):
        total = b.assign("add i32 " + b.assign("load volatile i32, ptr %scratch") + f", {x}")
        b.emit(f"store volatile i32 {total}, ptr %scratch")
    b.store(element(b, 1, "%task"), b.load("%scratch", "i32", 1))
    return b.module()


def scale(x, factor=1000, workers=4):
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return launch(scaling(factor), [x], [result], tasks=x.size, workers=workers, scratch_bytes=4)[0]


def test_loops_conditions_and_variables():
    b = Builder()
    start, stop = (b.assign(f"load i64, ptr {element(b, 0, n, 'i64')}") for n in (0, 1))
    total = b.variable("<1 x i64>")
    b.store(total, b.constant(0, "i64", 1))
    with b.loop(start, stop, 3) as i, b.loop(0, i) as j, b.when(b.assign(f"trunc i64 {j} to i1")):
        term = Vector(b.assign(f"bitcast i64 {j} to <1 x i64>"), "i64", 1)
        b.store(total, apply(b, "add", b.load(total, "i64", 1), term))
    with b.loop(5, 5):
        b.store(total, b.constant(-1, "i64", 1))
    b.store(element(b, 1), b.load(total, "i64", 1))
    for bounds in [(0, 20), (-4, 9), (7, 7), (9, 2)]:
        result = np.zeros(1, np.int64)
        run_directly(b.module(), [np.array(bounds), result], tasks=1, scratch_bytes=0)
        assert result[0] == sum(j for i in range(*bounds, 3) for j in range(i) if j % 2)


@pytest.mark.parametrize(("tasks", "workers"), [(1, 1), (1, 4), (2, 2), (100, 1), (1000, 3), (1000, 64)])
def test_launch(tasks, workers):
    x = np.arange(1, tasks + 1, dtype=np.int32)
    np.testing.assert_array_equal(jax.jit(lambda x: scale(x, workers=workers))(x), 1000 * x)


def test_scratch_is_aligned_and_one_a_worker():
    b = Builder()
    b.emit(f"store i32 {b.assign('ptrtoint ptr %scratch to i32')}, ptr {element(b, 0, '%task')}")
    result = jax.ShapeDtypeStruct((200_000,), np.uint32)
    (addresses,) = jax.jit(lambda: launch(b.module(), [], [result], tasks=200_000, workers=2, scratch_bytes=65))()
    distinct = np.unique(np.asarray(addresses))
    assert not (distinct % 64).any() and np.diff(distinct).tolist() in ([], [128])


def test_under_vmap_and_scan():
    x = np.arange(24, dtype=np.int32).reshape(4, 6)
    np.testing.assert_array_equal(jax.jit(jax.vmap(scale))(x), 1000 * x)
    thrice = jax.jit(lambda x: jax.lax.scan(lambda x, _: (scale(x, 2), None), x, length=3)[0])
    np.testing.assert_array_equal(thrice(x), 8 * x)


def test_concurrent_callers_compile_and_run():
    def call(seed):
        factor = 300 + seed % 2
        # Independent kernels of one executable run on the pool themselves.
        f = jax.jit(lambda x: sum(scale(x + n, factor) for n in range(6)))
        x = np.arange(seed, seed + 300, dtype=np.int32)
        with jax.default_device(jax.devices("cpu")[0]):
            return all(np.array_equal(f(x), factor * (6 * x + 15)) for _ in range(50))

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(call, range(6)))


def test_target_is_named_by_content():
    target = lambda *args: re.search(r"eggjit_\w+", jax.jit(lambda x: scale(x, *args)).lower(jnp.arange(8)).as_text())[
        0
    ]
    assert target(5, 1) == target(5, 2) != target(6, 1)


class MockXla:
    """A call frame of 64-bit words, whose thread pool the test controls. `threads=None` means there is no pool."""

    def __init__(self, threads, schedule):
        self.kept, self.destroyed = [], []
        word, helper = ctypes.c_uint64, ctypes.CFUNCTYPE(None, ctypes.c_uint64)

        def count_threads(request):
            if threads is None:
                return 77
            word.from_address(request[3]).value = threads
            return 0

        def submit(request):
            function, job = helper(request[3]), request[4]
            return schedule(lambda: function(job)) or 0

        functions = [0] * 13
        for index, f in {
            2: lambda request: self.destroyed.append(request[2]) or 0,
            11: submit,
            12: count_threads,
        }.items():
            self.kept.append(ctypes.CFUNCTYPE(word, ctypes.POINTER(word))(f))
            functions[index] = ctypes.cast(self.kept[-1], ctypes.c_void_p).value
        self.api = self.struct(*[0] * 6, *functions)

    def struct(self, *words):
        self.kept.append(np.array(words, np.uint64))
        return self.kept[-1].ctypes.data

    def call(self, module, x, workers):
        result, scratch = np.zeros_like(x), np.zeros(64 * workers + 64, np.uint8)
        buffers = lambda *arrays: [
            0,
            0,
            len(arrays),
            0,
            self.struct(*(self.struct(0, 0, 0, a.ctypes.data) for a in arrays)),
        ]
        attributes = self.struct(*(self.struct(0, self.struct(value)) for value in (64, x.size, workers)))
        frame = self.struct(0, 0, self.api, 0, 3, *buffers(x), *buffers(result, scratch), 0, 0, 3, 0, 0, attributes)
        assert ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(runtime._kernel(module)["handler"])(frame) is None
        return result


X = np.arange(500, dtype=np.int32)


def test_without_a_pool():
    xla = MockXla(None, schedule=None)
    np.testing.assert_array_equal(xla.call(scaling(7), X, workers=4), 7 * X)
    assert xla.destroyed == [77]


def test_pool_that_refuses_work():
    xla = MockXla(8, schedule=lambda helper: 78)
    np.testing.assert_array_equal(xla.call(scaling(7), X, workers=4), 7 * X)
    assert xla.destroyed == [78]


def test_helpers_that_start_after_the_call_touch_nothing():
    late = []
    result = MockXla(8, late.append).call(scaling(7), X, workers=3)
    np.testing.assert_array_equal(result, 7 * X)
    result[:] = 0
    assert len(late) == 2
    for helper in late:
        helper()
    assert not result.any()


def test_pool_that_runs_helpers_in_the_caller():
    np.testing.assert_array_equal(MockXla(8, lambda helper: helper()).call(scaling(7), X, workers=8), 7 * X)


@pytest.mark.parametrize(("threads", "workers"), [(16, 12), (3, 12)])
def test_helpers_recruit_helpers_up_to_the_limit(threads, workers):
    started = []

    def start(helper):
        thread = threading.Thread(target=helper)
        thread.start()
        started.append(thread)

    for _ in range(10):
        xla = MockXla(threads, start)
        np.testing.assert_array_equal(xla.call(scaling(20_000), X, workers), 20_000 * X)
        assert 0 < len(started) < min(threads, workers)
        while started:
            started.pop().join()


def test_every_worker_flushes_and_restores_its_mode():
    b = Builder()
    x = b.load(element(b, 0, "%task"), "f32", 1)
    b.store(element(b, 1, "%task"), apply(b, "square", x))
    small = np.full(100, 1e-20, np.float32)

    def on_a_new_thread(helper):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(helper)

    for workers in (1, 2):
        assert not MockXla(2, on_a_new_thread).call(b.module(), small, workers).view(np.int32).any()
        assert (small * small).view(np.int32).all()


def test_header_matches_the_runtime():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8-sig")
    functions = re.findall(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header)
    assert [functions[n] for n in (2, 11, 12)] == ["Error_Destroy", "ThreadPool_Schedule", "ThreadPool_NumThreads"]
    for struct, fields in {
        "CallFrame": "api ctx stage args rets attrs",
        "Args": "size types args",
        "Rets": "size types rets",
        "Attrs": "size types names attrs",
        "Buffer": "dtype data",
        "Api": "api_version internal_api",
        "Error_Destroy_Args": "error",
        "ThreadPool_Schedule_Args": "ctx task data",
        "ThreadPool_NumThreads_Args": "ctx num_threads",
    }.items():
        body = re.search(rf"struct XLA_FFI_{struct} {{(.*?)}};", re.sub("//.*", "", header), re.DOTALL)[1]
        expected = ["struct_size", "extension_start", *fields.split()]
        assert re.findall(r"(\w+);", body)[: len(expected)] == expected


@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "arm64-apple-darwin"])
def test_runtime_compiles_for_arm(triple):
    assert re.search(r"msr\s+FPCR", assembly(runtime_source(triple), triple, "generic", "+neon"))


def test_bad_launches_are_refused():
    with pytest.raises(ValueError, match="workers=0"):
        scale(jnp.arange(4), workers=0)
    with pytest.raises(ValueError, match="row-major"):
        run_directly(scaling(1), [X[::2], X.copy()], tasks=1, scratch_bytes=4)
    with pytest.raises(ValueError, match="riscv64"):
        runtime_source("riscv64-linux-gnu")
    b = Builder()
    b.emit("%itself = add i32 %itself, 1")
    with pytest.raises(RuntimeError, match="reference their own value"):
        run_directly(b.module(), [], tasks=1, scratch_bytes=0)
