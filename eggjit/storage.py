"""Programs as JSON data, for the cache. Reading this is many times quicker than parsing the text form."""

import base64
from typing import Any

import numpy as np

from eggjit.ir import DTYPES, Builder, Program, Type
from eggjit.ir.layout import Data
from eggjit.ir.types import type_of


def encoded(value: Any) -> Any:
    """A program that holds no Python object, or one of its attributes."""
    match value:
        case Program():
            return {"program": [[[n.op, n.args, encoded(n.attrs)] for n in value.nodes], value.outputs]}
        case Type():
            return {"type": encoded(tuple(value))}
        case Data():
            return {"data": [encoded(type_of(value.array)), base64.b64encode(value.array.tobytes()).decode()]}
        case complex():
            return {"complex": [value.real, value.imag]}
        case tuple():
            return list(map(encoded, value))
    return value


def decoded(value: Any) -> Any:
    """Checks each node's types as it is read."""
    match value:
        case list():
            return tuple(map(decoded, value))
        case {"program": [nodes, outputs]}:
            builder, values = Builder(), list[int]()
            for op, args, attrs in nodes:
                operands, attrs = [values[k] for k in args], decoded(attrs)
                values.append(builder.input(attrs[1]) if op == "input" else builder.add(op, operands, *attrs))
            return builder.finish([values[k] for k in outputs])
        case {"type": fields}:
            return Type(*decoded(fields))
        case {"data": [kind, content]}:
            shape, dtype, _ = decoded(kind)
            return Data(np.frombuffer(base64.b64decode(content), DTYPES[dtype]).reshape(shape))
        case {"complex": parts}:
            return complex(*parts)
    return value
