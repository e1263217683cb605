"""Compiles a kernel's LLVM IR in this process, and calls it from inside an XLA executable."""

import ctypes
import hashlib
import re
import sys
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jax
import llvmlite.binding as llvm
import numpy as np

_CACHE_LINE = 64

_PAGE = 1 << 16  # a multiple of any page size
_FRESHLY_MAPPED = 1 << 24  # bytes. A result this large may be new memory, whose page faults cost more than the kernel.

_HANDLER = """
declare ptr @handle(ptr, ptr, ptr)
define ptr @handler(ptr %frame) nounwind {
  %error = tail call ptr @handle(ptr %frame, ptr @task, ptr @prepare)
  ret ptr %error
}
declare i32 @madvise(ptr, i64, i32)
define internal void @prepare(ptr %results) nounwind {
ADVICE  ret void
}
"""
_ADVICE = """  %at.{k} = getelementptr ptr, ptr %results, i64 {k}
  %data.{k} = load ptr, ptr %at.{k}
  %inside.{k} = getelementptr i8, ptr %data.{k}, i64 {page}
  %page.{k} = call ptr @llvm.ptrmask.p0.i64(ptr %inside.{k}, i64 -{page})
  call i32 @madvise(ptr %page.{k}, i64 {length}, i32 14) ; MADV_HUGEPAGE
"""

# Every worker flushes subnormals, whatever mode its thread was in, so a result does not depend on who ran it.
_BY_ARCHITECTURE = {
    "x86_64": """
define internal i64 @start_flushing() nounwind {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %control = load i32, ptr %slot
  %mode = zext i32 %control to i64
  %flushing = or i64 %mode, u0x8040 ; flush to zero, denormals are zero
  call void @set_float_mode(i64 %flushing)
  ret i64 %mode
}
define internal void @set_float_mode(i64 %mode) nounwind {
  %slot = alloca i64
  store i64 %mode, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
define internal void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
""",
    "aarch64": """
define internal i64 @start_flushing() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %flushing = or i64 %mode, u0x1000000 ; FZ
  call void @set_float_mode(i64 %flushing)
  ret i64 %mode
}
define internal void @set_float_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
define internal void @pause() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
""",
}

_lock = threading.Lock()  # held around the cached compilers below, so that two threads never compile one module


@cache
def host_features() -> frozenset[str]:
    """LLVM's names for the instruction sets at hand."""
    return frozenset(flag[1:] for flag in _host_flags().split(",") if flag.startswith("+"))


def host_vector_bytes() -> int:
    return 64 if "avx512f" in host_features() else 32 if "avx" in host_features() else 16


def host_vector_registers() -> int:
    return 16 if host_features().isdisjoint({"avx512f", "neon"}) else 32


def launch(
    module: str,
    args: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    *,
    tasks: int,
    workers: int,
    scratch_bytes: int,
) -> list[jax.Array]:
    """Stage a call that runs the module's `@task` once for each index below `tasks`, on up to `workers` threads.

    `%buffers` holds the data pointers of `args` and then of `results`, all row-major. `%scratch` is the worker's
    own: `scratch_bytes` long, aligned to 64 bytes and not initialized.
    """
    if tasks < 0 or workers < 1 or scratch_bytes < 0:
        raise ValueError(
            f"A launch needs workers >= 1 and no negative size, but {tasks=}, {workers=}, {scratch_bytes=}."
        )
    workers = min(workers, max(tasks, 1))
    share = -(-scratch_bytes // _CACHE_LINE) * _CACHE_LINE
    scratch = jax.ShapeDtypeStruct((workers * share + _CACHE_LINE,), np.uint8)
    with _lock:
        target = _register(module, _advice([*results, scratch]))
    call = jax.ffi.ffi_call(target, [*results, scratch], vmap_method="sequential")
    return list(call(*args, scratch_bytes=np.int64(share), tasks=np.int64(tasks), workers=np.int64(workers)))[:-1]


def run_directly(module: str, arrays: Sequence[np.ndarray], tasks: int, scratch_bytes: int | np.ndarray) -> None:
    """Run every task on this thread, without XLA, in the memory of `arrays`: the arguments, then the results.

    In place of the scratch's size, the caller may give the scratch itself.
    """
    if not all(array.flags.c_contiguous for array in arrays):
        raise ValueError("A kernel reads row-major memory. Pass each array through np.ascontiguousarray first.")
    with _lock:
        kernel = _kernel(module)["task"]
        run_in_order = _runtime()["run_in_order"]
    buffers = np.array([array.ctypes.data for array in arrays], np.uintp)
    space = np.empty(scratch_bytes + _CACHE_LINE, np.uint8) if isinstance(scratch_bytes, int) else scratch_bytes
    scratch = space[-space.ctypes.data % _CACHE_LINE :]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    signature(run_in_order)(kernel, buffers.ctypes.data, tasks, scratch.ctypes.data)


def assembly(module: str, triple: str, cpu: str, features: str) -> str:
    """What the module compiles to on any machine, such as `("aarch64-linux-gnu", "neoverse-n1", "+neon")`."""
    machine = _machine(triple, cpu, features)
    return machine.emit_assembly(_optimize(module, machine))


def runtime_source(triple: str) -> str:
    """runtime.ll, completed for an architecture and for the FFI version of the installed jaxlib."""
    if (architecture := _architecture(triple)) not in _BY_ARCHITECTURE:
        raise ValueError(f'CPU kernels need x86-64 or AArch64, not {triple}. Pass kernels="never".')
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8-sig")
    source = Path(__file__).with_suffix(".ll").read_text(encoding="utf-8-sig")
    for name, number in re.findall(r"#define XLA_FFI_(API_MAJOR|API_MINOR) (\d+)", header):
        source = source.replace(name, number)
    return source + _BY_ARCHITECTURE[architecture]


def _advice(results: Sequence[jax.ShapeDtypeStruct]) -> str:
    """Asks Linux for huge pages under large results, as NumPy does. A refusal changes nothing."""
    sizes = {k: result.size * result.dtype.itemsize for k, result in enumerate(results) if sys.platform == "linux"}
    large = {k: (size // _PAGE - 1) * _PAGE for k, size in sizes.items() if size >= _FRESHLY_MAPPED}
    return "".join(_ADVICE.format(k=k, page=_PAGE, length=length) for k, length in large.items())


@cache
def _register(module: str, advice: str) -> str:
    kernel = _kernel(module, advice)
    jax.ffi.register_ffi_target(kernel.name, jax.ffi.pycapsule(kernel["handler"]), platform="cpu")
    return kernel.name


@cache
def _kernel(module: str, advice: str = "") -> llvm.ResourceTracker:
    module += _HANDLER.replace("ADVICE", advice)
    name = "eggjit_" + hashlib.sha256(module.encode()).hexdigest()[:32]
    library = llvm.JITLibraryBuilder().import_symbol("handle", _runtime()["handle"])
    return _link(name, module, library.export_symbol("task").export_symbol("handler"), effort=2)


@cache
def _runtime() -> llvm.ResourceTracker:
    library = llvm.JITLibraryBuilder().export_symbol("handle").export_symbol("run_in_order")
    return _link("runtime", runtime_source(llvm.get_process_triple()), library, effort=0)


def _link(name: str, source: str, library: llvm.JITLibraryBuilder, effort: int) -> llvm.ResourceTracker:
    """Compile into executable memory. It lasts as long as the result does, and XLA never forgets a target."""
    machine = _machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), _host_flags(), effort)
    code = machine.emit_object(_optimize(source, machine))
    return library.add_object_img(code).add_current_process().link(_loader(), name)


@cache
def _loader() -> llvm.LLJIT:
    # JITLink keeps code beside its constants, which the small code model relies on. MCJIT does not.
    return llvm.create_lljit_compiler(use_jit_link=True)


@cache
def _machine(triple: str, cpu: str, features: str, effort: int = 2) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # In the default, large code model each use of a constant first loads its address into a register.
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=effort, reloc="pic", codemodel="small")


def _optimize(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The emitter has already vectorized, unrolled, hoisted and shared, so few passes pay for their time."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # raises, where the code generator would abort the process
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _host_flags() -> str:
    if _architecture(llvm.get_process_triple()) == "aarch64":
        return "+neon"  # always there, and all that these kernels use
    return llvm.get_host_cpu_features().flatten()


def _architecture(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")
