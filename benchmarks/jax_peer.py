"""The benchmark's GINE as a Jraph user would write it: batches padded by NumPy, and one jitted update.

It needs only JAX, so the few lines that Jraph, Haiku and Optax would provide are spelled out.
"""

import os
import time

import numpy as np

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other settings share the GPU.

import jax
import jax.numpy as jnp


def padded_batches(graphs, nodes, edges, slots):
    """As ``jraph.dynamically_batch``: a batch is closed when the next graph does not fit, and one graph pads it."""
    held, used = [], np.zeros(3, int)
    for graph in graphs:
        size = len(graph["x"]), len(graph["edge_attr"]), 1
        if held and (used + size > (nodes - 1, edges, slots - 1)).any():
            yield _joined(held, nodes, edges, slots)
            held, used = [], np.zeros(3, int)
        held.append(graph)
        used += size
    yield _joined(held, nodes, edges, slots)


def _joined(graphs, nodes, edges, slots):
    def padded(parts, size, value=0):
        rows = np.concatenate(parts)
        return np.concatenate([rows, np.full((size - len(rows), *rows.shape[1:]), value, rows.dtype)])

    counts = np.array([len(graph["x"]) for graph in graphs])
    links = [graph["edge_index"].T + start for graph, start in zip(graphs, counts.cumsum() - counts)]
    sizes = {"x": nodes, "edge_attr": edges, "y": slots}
    return {
        **{key: padded([graph[key] for graph in graphs], size) for key, size in sizes.items()},
        "links": padded(links, edges, nodes - 1).astype(np.int32),
        "owners": padded([np.arange(len(graphs), dtype=np.int32).repeat(counts)], nodes, slots - 1),
        "count": np.int32(len(graphs)),
    }


def loss_of(weights, statistics, batch):
    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    slots, (senders, receivers) = len(batch["y"]), batch["links"].T
    is_node, is_graph = (batch["owners"] < batch["count"])[:, None], (jnp.arange(slots) < batch["count"])[:, None]
    h, bonds, rows, updated = linear("atoms", batch["x"]), linear("bonds", batch["edge_attr"]), is_node.sum(), []
    for layer, (old_mean, old_variance) in enumerate(statistics):
        h = h + jax.ops.segment_sum(jax.nn.relu(h[senders] + bonds), receivers, len(h))
        h = linear(f"convs.{layer}.nn.2", jax.nn.relu(linear(f"convs.{layer}.nn.0", h)))
        mean = (h * is_node).sum(0) / rows
        variance = ((h - mean) ** 2 * is_node).sum(0) / rows
        h = (h - mean) * jax.lax.rsqrt(variance + 1e-5) * weights[f"norms.{layer}.weight"]
        h = jax.nn.relu(h + weights[f"norms.{layer}.bias"]) * is_node
        updated.append((0.9 * old_mean + 0.1 * mean, 0.9 * old_variance + 0.1 * variance * rows / (rows - 1)))
    errors = (linear("head", jax.ops.segment_sum(h, batch["owners"], slots)) - batch["y"]) * is_graph
    return (errors**2).sum() / batch["count"], (updated, jnp.abs(errors).sum())


@jax.jit
def update(state, batch):
    """One step of Adam. The sum of the absolute errors stays on the device."""
    weights, statistics, first, second, step, total = state
    gradients, (statistics, error) = jax.grad(loss_of, has_aux=True)(weights, statistics, batch)
    step += 1
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)

    def moved(weight, m, v):
        return weight - 1e-3 * m / (1 - 0.9**step) / (jnp.sqrt(v / (1 - 0.999**step)) + 1e-8)

    return jax.tree.map(moved, weights, first, second), statistics, first, second, step, total + error


def state_of(net):
    weights = {name: jnp.asarray(weight.detach().numpy()) for name, weight in net.named_parameters()}
    statistics = [(jnp.asarray(n.running_mean.numpy()), jnp.asarray(n.running_var.numpy())) for n in net.norms]
    zeros = jax.tree.map(jnp.zeros_like, weights)
    return weights, statistics, zeros, zeros, jnp.float32(0), jnp.float32(0)


def train_with_jax(net, train, batch_size, args, pass_turn):
    """Start from the weights of torch's ``net``, and return the seconds of each epoch."""
    jax.config.update("jax_platforms", "cuda" if args.accelerator == "gpu" else "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")  # Float32 like the others, and not TF32.
    graphs = [{key: value.numpy() for key, value in graph} for graph in train]
    rows = np.array([(len(graph["x"]), len(graph["edge_attr"])) for graph in graphs])
    nodes, edges = (np.maximum(rows.mean(0) * batch_size, rows.max(0)) // 64 + 1).astype(int) * 64
    state, order, seconds = state_of(net), np.random.default_rng(0), []
    for _ in range(args.warm_up + args.epochs):
        start, state = time.perf_counter(), (*state[:-1], jnp.float32(0))
        for batch in padded_batches([graphs[i] for i in order.permutation(len(graphs))], nodes, edges, batch_size + 1):
            state = update(state, batch)
        score = float(state[-1]) / len(graphs)
        seconds.append(time.perf_counter() - start)
        pass_turn()
    return {"train": seconds, "train score": score}
