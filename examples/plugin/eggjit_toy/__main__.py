from collections import Counter

import jax
import numpy as np

import eggjit
from eggjit import conformance
from eggjit_toy import hold_exponentials

x = np.random.default_rng(0).standard_normal((32, 64), np.float32)
program, report = eggjit.optimize(eggjit.trace(jax.nn.softmax)(x), target="toy", passes=[hold_exponentials])
np.testing.assert_allclose(program(x), jax.nn.softmax(x), rtol=1e-5)
print(program, *(kernel.moves for kernel in report.kernels), sep="\n")
print(dict(Counter(verdict.outcome for verdict in conformance.check("toy"))))
