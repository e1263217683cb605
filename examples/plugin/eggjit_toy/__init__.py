"""A target, a pass and a back end for eggjit."""

from pathlib import Path
from typing import Any

from eggjit.ir import Builder, Program
from eggjit.options import Pass

PROFILE = Path(__file__).with_name("toy.toml")


def pin_exponentials(program: Program, job: Any) -> Program:
    builder = Builder(program.input_types)
    values = list(builder.inputs)
    for op, args, attrs, _ in program.nodes[len(values) :]:
        value = builder.add(op, [values[k] for k in args], *attrs)
        values.append(builder.add("pin", [value], job.target.spaces[-1].name) if op == "exp" else value)
    return builder.finish([values[k] for k in program.outputs])


hold_exponentials = Pass("hold_exponentials", pin_exponentials, before="fuse")
