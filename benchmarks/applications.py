"""Programs from six fields, as their users would write them. Each is built like those in workloads.py."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads import Workload, cross_entropy, layer_norm, squared_distances, workload

APPLICATIONS: dict[str, Workload] = {}
application = partial(workload, table=APPLICATIONS)


@application("statistics")
def leverage_scores(i):
    return lambda x: jnp.diag(x @ jnp.linalg.inv(x.T @ x) @ x.T), (i.normal(i.n(3000) + 64, 32),)


@application("statistics")
def double_centering(i):
    def centre(kernel):
        h = jnp.eye(len(kernel), dtype=kernel.dtype) - jnp.ones_like(kernel) / len(kernel)
        return h @ kernel @ h

    return centre, (i.normal(i.n(1024), i.n(1024)),)


@application("statistics")
def kernel_density(i):
    log_density = lambda x, samples: jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(x[:, None], samples, 0.3), 1)
    return log_density, (i.normal(i.n(3000)), i.normal(i.n(3000)))


@application("statistics")
def discrepancy_gradient(i):
    overlap = lambda a, b: jnp.exp(-squared_distances(a, b) / 8).mean()
    discrepancy = lambda x, y: overlap(x, x) + overlap(y, y) - 2 * overlap(x, y)
    return jax.value_and_grad(discrepancy), (i.normal(i.n(1500), 8), i.normal(i.n(1500), 8) + 1)


@application("statistics")
def kmeans_step(i):
    def step(x, centres):
        members = jax.nn.one_hot(squared_distances(x, centres).argmin(1), len(centres), dtype=x.dtype)
        return members.T @ x / (members.sum(0)[:, None] + 1)

    return step, (i.normal(i.n(20000), 16), i.normal(64, 16))


@application("statistics")
def logistic_gradient(i):
    loss = lambda w, x, y: jax.nn.softplus(-y * (x @ w)).mean()
    return jax.value_and_grad(loss), (i.normal(100, std=0.1), i.normal(i.n(50000), 100), i.normal(i.n(50000)))


@application("statistics")
def survival_gradient(i):
    def loss(w, x, times):
        at_risk = times >= times[:, None]
        return -(x @ w - jnp.log((at_risk * jnp.exp(x @ w)).sum(1))).mean()

    return jax.value_and_grad(loss), (i.normal(20, std=0.1), i.normal(i.n(3000), 20), i.normal(i.n(3000)))


@application("statistics")
def unit_columns(i):
    return lambda x: x / jnp.linalg.norm(x, axis=0), (i.normal(i.n(4000), 700),)


@application("physics")
def periodic_potential(i):
    def potential(x):
        d = (x[:, None] - x + 5) % 10 - 5
        return (((d**2.0).sum(-1) + 0.1) ** -0.5).sum(1)

    return potential, (i.normal(i.n(1500), 3, std=4),)


@application("physics")
def lennard_jones_forces(i):
    def energy(x):
        d = x[:, None] - x[None]
        d = d - 10 * jnp.round(d / 10)
        sixth = ((d**2).sum(-1) + 0.5) ** -3
        return jnp.triu(4 * (sixth * sixth - sixth), 1).sum()

    return jax.value_and_grad(energy), (i.normal(i.n(1500), 3, std=3),)


@application("physics")
def biot_savart(i):
    def field(x, wire, current):
        r = x[:, None] - wire
        return (jnp.cross(current[None], r) / (jnp.linalg.norm(r, axis=-1, keepdims=True) ** 3 + 0.1)).sum(1)

    return field, tuple(i.normal(i.n(1500), 3) for _ in range(3))


@application("physics")
def separable_operator(i):
    def apply(a, v):
        eye = jnp.eye(len(a), dtype=a.dtype)
        return (jnp.kron(eye, a) + jnp.kron(a, eye)) @ v

    n = i.n(48)
    return apply, (i.normal(n, n), i.normal(n * n))


@application("physics")
def power_iteration(i):
    def dominant(a, v):
        def step(v, _):
            u = a.T @ a @ v
            return u / jnp.linalg.norm(u), None

        return lax.scan(step, v, length=10)[0]

    return dominant, (i.positive(i.n(1024), i.n(512)), i.positive(i.n(512)))


@application("vision")
def best_box_overlap(i):
    def overlap(a, b):
        sides = jnp.clip(jnp.minimum(a[:, None, 2:], b[:, 2:]) - jnp.maximum(a[:, None, :2], b[:, :2]), 0)
        shared = sides[..., 0] * sides[..., 1]
        area = lambda box: (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1])
        return (shared / (area(a)[:, None] + area(b) - shared)).max(1)

    return overlap, tuple(i.positive(i.n(2000), 4).at[:, 2:].add(1.5) for _ in range(2))


@application("vision")
def chamfer_gradient(i):
    def distance(x, y):
        d = squared_distances(x, y)
        return d.min(0).mean() + d.min(1).mean()

    return jax.value_and_grad(distance), (i.normal(i.n(2500), 3), i.normal(i.n(2500), 3))


@application("vision")
def splatting_gradient(i):
    def loss(centres, widths, colours, axis):
        pixels = jnp.stack(jnp.meshgrid(axis, axis), -1)
        weights = jnp.exp(-(((pixels[:, :, None] - centres) / widths) ** 2).sum(-1))
        return (jnp.einsum("hwk,kc->hwc", weights, colours) ** 2).mean()

    axis = jnp.linspace(-2, 2, i.n(128), dtype=i.dtype)
    return jax.grad(loss, (0, 1, 2)), (i.normal(200, 2), i.positive(200, 2), i.normal(200, 3), axis)


@application("vision")
def batch_norm_gradient(i):
    def loss(x, gain, c):
        return (jax.nn.silu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * gain) * c).sum()

    shape = 16, i.n(56), 56, 64
    return jax.grad(loss, (0, 1)), (i.normal(*shape), i.normal(64), i.normal(*shape))


@application("vision")
def group_norm(i):
    def normalize(x, gain):
        y = x.reshape(len(x), -1, 8, 8)
        y = (y - y.mean((1, 3), keepdims=True)) / jnp.sqrt(y.var((1, 3), keepdims=True) + 1e-5)
        return jax.nn.silu(y.reshape(x.shape) * gain)

    return normalize, (i.normal(16, i.n(56), 56, 64), i.normal(64))


@application("vision")
def class_token(i):
    block = lambda x, up, down: (x + jax.nn.gelu(layer_norm(x, 1) @ up) @ down)[:, 0]
    return block, (i.normal(16, i.n(197), 256), i.normal(256, 1024, std=0.06), i.normal(1024, 256, std=0.03))


@application("vision")
def bilateral_filter(i):
    def smooth(image):
        (height, width), padded = image.shape, jnp.pad(image, 2, mode="edge")
        window = jnp.stack([padded[y : y + height, x : x + width] for y in range(5) for x in range(5)])
        weights = jnp.exp(-4 * (window - image) ** 2)
        return (weights * window).sum(0) / weights.sum(0)

    return smooth, (i.normal(i.n(500), i.n(500)),)


@application("graphs")
def neighbour_distances(i):
    def distances(x):
        return jnp.sort(jnp.fill_diagonal(squared_distances(x, x), jnp.inf, inplace=False))[:, :4]

    return distances, (i.normal(i.n(1000) + 4, 3),)


@application("graphs")
def graph_convolution(i):
    def layer(edges, x, w):
        edges = edges + jnp.eye(len(edges), dtype=edges.dtype)
        scale = jnp.diag(edges.sum(1) ** -0.5)
        return jax.nn.relu(scale @ edges @ scale @ x @ w)

    n = i.n(1500)
    return layer, (i.positive(n, n), i.normal(n, 256), i.normal(256, 16))


@application("graphs")
def graph_attention(i):
    def layer(h, source, target, edges):
        scores = jax.nn.leaky_relu((h @ source)[:, None] + h @ target)
        return jax.nn.softmax(jnp.where(edges > 0.6, scores, -1e9)) @ h

    n = i.n(2000)
    return layer, (i.normal(n, 32), i.normal(32), i.normal(32), i.positive(n, n))


@application("graphs")
def edge_messages(i):
    n = i.n(1000)
    layer = lambda h, senders, receivers, w: jax.ops.segment_sum(jnp.tanh(h[senders] @ w), receivers, n)
    return layer, (i.normal(n, 128), i.labels(20 * n, n), i.labels(20 * n, n), i.normal(128, 128, std=0.1))


@application("graphs")
def shortest_path_step(i):
    return lambda d: (d[:, :, None] + d[None]).min(1), (i.positive(i.n(256), i.n(256)),)


@application("signals")
def periodogram(i):
    def power(t, x, frequencies):
        phase = frequencies[:, None] * t
        return (x * jnp.cos(phase)).sum(1) ** 2 + (x * jnp.sin(phase)).sum(1) ** 2

    return power, tuple(i.normal(i.n(3000)) for _ in range(3))


@application("signals")
def uneven_fourier_transform(i):
    transform = lambda t, x, frequencies: jnp.abs(jnp.exp(-2j * jnp.pi * frequencies[:, None] * t) @ x)
    return transform, tuple(i.normal(i.n(1500)) for _ in range(3))


@application("signals")
def autocorrelation(i):
    n, lags = i.n(16000), 256
    return lambda x: (x[jnp.arange(lags)[:, None] + jnp.arange(n)] * x[:n]).sum(1), (i.normal(n + lags),)


@application("signals")
def hidden_markov_likelihood(i):
    def likelihood(transitions, emissions):
        step = lambda alpha, e: (jax.nn.logsumexp(alpha[:, :, None] + transitions, 1) + e, None)
        return jax.nn.logsumexp(lax.scan(step, emissions[0], emissions[1:])[0], 1)

    return likelihood, (i.normal(i.n(128), i.n(128)), i.normal(20, 32, i.n(128)))


@application("language")
def windowed_grouped_attention(i):
    def attend(q, k, v):
        k, v = (jnp.repeat(t, 4, 1) for t in (k, v))
        scores = 30 * jnp.tanh(jnp.einsum("qhd,khd->hqk", q, k) / 240)
        at = jnp.arange(len(q))
        visible = (at[:, None] >= at) & (at[:, None] - at < 256)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(visible, scores, -1e30)), v)

    n = i.n(1024)
    return attend, (i.normal(n, 8, 64), i.normal(n, 2, 64), i.normal(n, 2, 64))


@application("language")
def library_attention(i):
    attend = lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return attend, tuple(i.normal(2, i.n(1024), 4, 64) for _ in range(3))


@application("language")
def projection_loss_gradient(i):
    loss = lambda h, w, bias, labels: cross_entropy((h @ w + bias).reshape(len(labels), -1), labels)
    args = i.normal(4, i.n(256), 128), i.normal(128, 8192, std=0.1), i.normal(8192), i.labels(4 * i.n(256), 8192)
    return jax.value_and_grad(loss, (0, 1)), args


@application("language")
def contrastive_gradient(i):
    def loss(a, b):
        a, b = (t / jnp.linalg.norm(t, axis=1, keepdims=True) for t in (a, b))
        logits = a @ b.T / 0.1
        return -(jnp.diag(jax.nn.log_softmax(logits, 0)) + jnp.diag(jax.nn.log_softmax(logits, 1))).mean()

    return jax.value_and_grad(loss, (0, 1)), (i.normal(i.n(2048), 64), i.normal(i.n(2048), 64))


@application("language")
def distillation_gradient(i):
    def loss(student, teacher):
        gap = jax.nn.log_softmax(teacher / 2) - jax.nn.log_softmax(student / 2)
        return (jax.nn.softmax(teacher / 2) * gap).sum(-1).mean()

    return jax.value_and_grad(loss), (i.normal(i.n(1000), 4000), i.normal(i.n(1000), 4000))


@application("language")
def adapter_gradient(i):
    loss = lambda a, b, w, x: jnp.tanh(x @ (w + 2 * a @ b)).sum()
    n = i.n(1024)
    args = i.normal(n, 8, std=0.1), i.normal(8, n, std=0.01), i.normal(n, n, std=0.03), i.normal(32, n)
    return jax.grad(loss, (0, 1)), args
