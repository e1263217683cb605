"""The fusion family under torch.compile, on the same arguments. It needs PyTorch, and on a CPU a C++ compiler."""

import jax
import numpy as np
import torch

DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"


def squared_distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def gravity(x, mass):
    d = x[:, None] - x[None]
    return (d * mass[:, None] * torch.rsqrt((d * d).sum(-1, keepdim=True) + 1e-2) ** 3).sum(1)


def sinkhorn(x, y):
    g = y.new_zeros(len(y))
    for _ in range(4):
        f = -torch.logsumexp(g[None] - squared_distances(x, y), 1)
        g = -torch.logsumexp(f[:, None] - squared_distances(x, y), 0)
    return g


def attention(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    visible = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    return torch.softmax(torch.where(visible, scores, -torch.inf), -1) @ v


def layer_norm_loss(x, gain, c):
    scale = torch.rsqrt(x.var(-1, keepdim=True, correction=0) + 1e-5)
    return ((x - x.mean(-1, keepdim=True)) * scale * gain * c).sum()


def mixture_loss(means, log_scales, x):
    z = (x[:, None] - means) * torch.exp(-log_scales)
    return -torch.logsumexp((-0.5 * z * z - log_scales).sum(-1), 1).mean()


# name: the function, how many of its first arguments get a gradient, and whether its value is a result too
PEERS = {
    "gravity": (gravity, 0, True),
    "gaussian_kernel_matvec": (lambda x, v: torch.exp(-squared_distances(x, x)) @ v, 0, True),
    "nearest_centroid": (lambda points, centres: squared_distances(points, centres).argmin(1), 0, True),
    "sinkhorn": (sinkhorn, 0, True),
    "attention": (attention, 0, True),
    "attention_gradient": (lambda q, k, v, c: (attention(q, k, v) * c).sum(), 3, False),
    "cross_entropy_gradient": (lambda x, y: -x.log_softmax(-1).gather(1, y[:, None]).mean(), 1, True),
    "layer_norm_gradient": (layer_norm_loss, 2, False),
    "row_statistics": (lambda x: (x.mean(1), x.std(1, correction=0), x.amax(1), x.argmax(1)), 0, True),
    "mixture_likelihood_gradient": (mixture_loss, 2, True),
}


def compiled(name):
    function, learned, gives_value = PEERS[name]
    function = torch.compile(function, dynamic=False)

    def call(*args):
        parameters = [x.requires_grad_() for x in args[:learned]]
        value = function(*args)
        gradients = torch.autograd.grad(value, parameters) if learned else ()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return (value, gradients) if gives_value else gradients

    return call


def tensors(args):
    dtype = lambda x: torch.int64 if x.dtype.kind == "i" else getattr(torch, x.dtype.name)
    return [torch.tensor(np.asarray(x, np.float64), dtype=dtype(x), device=DEVICE) for x in args]


def like(result, shapes):
    """PyTorch's result in the structure and dtypes of JAX's."""
    leaves, tree = jax.tree.flatten(shapes)
    arrays = (x.detach().cpu().double().numpy() for x in jax.tree.leaves(result))
    return tree.unflatten([x.astype(leaf.dtype) for x, leaf in zip(arrays, leaves, strict=True)])
