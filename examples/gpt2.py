"""Greedy decoding with GPT-2's public weights (550 MB), from the Hugging Face hub or a folder given as the argument."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import eggjit

LAYERS, HEADS = 12, 12
PROMPT = "The best way to optimize a program is"


def fetch(name, folder=None):
    return str(Path(folder, name)) if folder else hf_hub_download("openai-community/gpt2", name)


def tokenizer(folder=None):
    found = Tokenizer.from_file(fetch("tokenizer.json", folder))
    return found.compile() if hasattr(found, "compile") else found  # from tokenizers 1.0 on


def setup(size=64, folder=None):
    """The prompt in a window of this many tokens, with its length, and the weights."""
    stored = load_file(fetch("model.safetensors", folder))
    weights = {name: x for name, x in stored.items() if not name.endswith(".attn.bias")}  # those are masks
    prompt = tokenizer(folder).encode(PROMPT).ids
    return (jnp.array([*prompt, *[0] * (size - len(prompt))], jnp.int32), jnp.int32(len(prompt))), weights


def logits(weights, tokens):
    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{k}" for k in range(LAYERS)):
        mixed = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = (part.reshape(len(x), HEADS, -1) for part in jnp.split(mixed, 3, -1))
        x += linear(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), f"{layer}.attn.c_proj")
        x += linear(jax.nn.gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def step(state, weights):
    tokens, length = state
    token = logits(weights, tokens)[length - 1].argmax()
    return (tokens.at[length].set(token), length + 1), token


if __name__ == "__main__":
    folder = sys.argv[1] if len(sys.argv) > 1 else None
    decode = eggjit.jit(step)
    state, weights = setup(folder=folder)
    for _ in range(24):
        state, _ = decode(state, weights)
    print(tokenizer(folder).decode(state[0][: state[1]].tolist()))
