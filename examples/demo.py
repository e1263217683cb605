"""One step of kernel regression, before and after eggjit, with the speed-up measured on this machine."""

import jax.numpy as jnp
import numpy as np

import eggjit
from eggjit.timing import compare, load_compilers


def predict(points, basis, mixing, weights):
    """As the textbook has it: a 4096 x 4096 kernel matrix, times two matrices, times a vector."""
    distances = ((points[:, None] - points[None]) ** 2).sum(-1)
    return jnp.exp(-distances) @ basis @ mixing @ weights


def main() -> None:
    rng = np.random.default_rng(0)
    args = [rng.standard_normal(shape, np.float32) for shape in [(4096, 3), (4096, 64), (64, 64), (64,)]]
    load_compilers()
    comparison = compare(predict, [args])

    program = eggjit.trace(predict)(*args)
    result = eggjit.optimize(program, target=None)
    print(f"# Before\n\n{program}\n# After\n\n{result.program}")
    print(f"Rules behind it: {', '.join(result.report.rules_used)}\n\n{comparison}")
    if not comparison.right:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
