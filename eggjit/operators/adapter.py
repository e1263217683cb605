"""A compiled operator as NetKet's own kind of operator."""

from typing import Any

from jax.tree_util import register_pytree_node_class
from netket.operator import DiscreteJaxOperator


@register_pytree_node_class
class NetKetOperator(DiscreteJaxOperator):
    def __init__(self, hilbert: Any, compiled: Any, hermitian: bool):
        super().__init__(hilbert)
        self.compiled, self.hermitian = compiled, hermitian

    @property
    def dtype(self) -> Any:
        return self.compiled.dtype

    @property
    def is_hermitian(self) -> bool:
        return self.hermitian

    @property
    def max_conn_size(self) -> int:
        return self.compiled.max_conn_size

    def get_conn_padded(self, x: Any) -> tuple[Any, Any]:
        return self.compiled.get_conn_padded(x)

    def tree_flatten(self) -> tuple[tuple[Any], tuple[Any, bool]]:
        return (self.compiled,), (self.hilbert, self.hermitian)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, bool], children: tuple[Any]) -> "NetKetOperator":
        return cls(static[0], children[0], static[1])
