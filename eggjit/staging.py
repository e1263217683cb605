"""Optimizes a tagged `jax.jit` call while JAX lowers it, when the platform and the devices are known."""

import logging
import os
import platform as machine
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend import source_info_util

import eggjit.lower  # noqa: F401 - fills the table of back ends
from eggjit import compat, sharding, sources
from eggjit.importer import Importer, Surroundings, Unstatable, inlined_size
from eggjit.ir import OPS, Node, Program, foreign, lower
from eggjit.ir.program import changed_bodies, without_kernels
from eggjit.options import Options
from eggjit.pipeline import improved
from eggjit.sharded_bodies import with_sharded_bodies
from eggjit.targets import load_target, target_at_hand

MAX_EQUATIONS = 100_000

log = logging.getLogger("eggjit")
source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)


def lower_optimized(jaxpr: Any, tag: str, options: Options, context: Any, *args: Any) -> Sequence[Any]:
    """A lowering rule for `jaxpr`. Where nothing is gained, XLA gets just what `jax.jit` would give it."""
    if inlined_size(jaxpr, {}) > MAX_EQUATIONS:
        log.warning("a program of over %s equations was left as written", f"{MAX_EQUATIONS:,}")
        return compat.lower_jaxpr(context, jaxpr, args)
    lower_body = lambda body, *rest: lower_optimized(body, tag, options, *rest)
    jaxpr, platforms = with_sharded_bodies(jaxpr, lower_body), compat.platforms(context)
    outside = Surroundings(tag)
    try:
        with compat.plain_settings():
            importer = Importer(platforms[0] if len(platforms) == 1 else None, compat.current_context(), outside)
            program = importer.program(jaxpr)
    except Unstatable as kind:
        log.info("a program was left to XLA, since it holds a value of type %s", kind)
        return compat.lower_jaxpr(context, jaxpr, args)
    target = load_target(options.target or target_at_hand(platforms[0]))
    devices = devices_for_kernels(context) if platforms == (target.platform,) else []
    if devices and platforms != ("cpu",) and jax.process_count() > 1 and options.tune is not False:
        devices = []  # a GPU kernel must pass a trial first, and every process must compile the same program
    settings = options._replace(target=target, kernels=options.kernels if devices else "never")
    if devices and (len(devices) > 1 or jax.process_count() > 1):
        # The whole arrays may not fit on one device, and every process must compile the same program.
        settings = settings._replace(tune=False)
    with compat.plain_settings():
        optimized = improved(program, settings, devices[0].device_kind if devices else "")
    if optimized is None:
        return compat.lower_jaxpr(context, jaxpr, args)
    calls: dict[str, Callable[[Node], Any]] = {"primitive": partial(opaque_call, outside)}
    if len(devices) > 1:
        bodies = [node.attrs[0] for node in optimized.walk() if node.op == "kernel"]
        optimized = without_kernels(optimized, set(filter(sharding.can_split, bodies)))
        calls["kernel"] = lambda node: sharding.kernel_call(node.attrs[0], devices, lower_body)
    resolved = with_calls(optimized, calls, sources.Sources(optimized, [importer]))
    avals = [*context.avals_in, *(aval for _, aval in outside.captured)]
    constants = [compat.lower_constant(context, *pair) for pair in outside.captured]
    with compat.plain_settings():
        run = lambda *xs: lower(resolved, xs)
        results = compat.lower_function(context, run, list(map(compat.plain, avals)), [*args, *constants])
    return [compat.as_typed(context, value, aval) for value, aval in zip(results, context.avals_out)]


def devices_for_kernels(context: Any) -> list[Any]:
    """As many devices as will share this code, or none if generated kernels cannot run there."""
    name, count = compat.platforms(context)[0], compat.partitions(context)
    if compat.is_exporting(context) or compat.is_offloaded(context):
        return []
    # A call that the partitioner splits differs between processes, and JAX 0.12 then hangs in their collectives.
    can_partition = jax.config.values["jax_use_shardy_partitioner"] and jax.process_count() == 1
    if count is None or (count > 1 and not can_partition):
        return []
    try:
        devices = jax.devices(name)
    except RuntimeError:  # lowering for a platform that this machine lacks
        return []
    if name == "cpu":
        is_supported = os.name == "posix" and machine.machine() in ("x86_64", "aarch64", "arm64")
    else:
        is_supported = name == "cuda" and all(d.compute_capability == "9.0" for d in jax.local_devices(backend=name))
    return list(devices[:count]) if is_supported and count <= len(devices) else []


def opaque_call(outside: Surroundings, node: Node) -> Callable[..., Any] | None:
    if node.attrs[0] != foreign.OPAQUE:
        return None
    path = outside.opaque[dict(node.attrs[1])["number"]]
    eqn = path[-1]

    def call(*xs: Any) -> list[Any]:
        with sources.at(*sources.common_source([path])):
            avals = [var.aval for var in eqn.outvars]
            return compat.bind_lowering(partial(compat.lower_equation, eqn), xs, avals, eqn.effects)

    return call


def with_calls(program: Program, calls: dict[str, Callable[[Node], Any]], origins: sources.Sources) -> Program:
    """The program, with each node as a function that lowers it at its source. `calls` may replace an op's own."""

    def lower_node(k: int, call: Callable[..., Any], *xs: Any) -> Any:
        with origins.around(k):
            return call(*xs)

    def resolved(k: int, node: Node) -> Node:
        # A product of converted operands is lowered with them, as one op.
        is_mixed = node.op == "einsum" and all(program.nodes[arg].op == "convert" for arg in node.args)
        if node.op in ("input", "item", "convert") or is_mixed:
            return node
        node = changed_bodies(node, lambda body: with_calls(body, calls, origins.within(k, body)))
        call = calls[node.op](node) if node.op in calls else None
        function = partial(lower_node, k, call or (lambda *xs: OPS[node.op].lower(list(xs), *node.attrs)))
        return Node("primitive", node.args, (foreign.host(function), (), True, node.type), node.type)

    return replace(program, nodes=tuple(resolved(k, node) for k, node in enumerate(program.nodes)))
