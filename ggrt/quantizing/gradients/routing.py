"""The choice of experts, and what it costs when an error changes that choice."""

import numpy as np

from ggrt.graph import ops
from ggrt.quantizing.gradients.rule import Applied, Array, Run, floats_or, sigmoid, softmax, through_softmax

# Flips grow with an error's size, and not with its square, so their cost is a square's only near one size.
# This is that size, over how much a score varies between tokens. It was fitted to Granite MoE at 5 bits.
_USUAL_ERROR = 0.13


def route(op: ops.Route, run: Run, scores: Array) -> Applied:
    """Choose the experts. The gains have a derivative, and a change of choice gets a stand-in for one."""
    probabilities = sigmoid(scores) if op.sigmoid else softmax(scores.copy())
    keys = _routing_keys(op, probabilities) if op.sorts_probabilities else scores
    order = np.argsort(-keys, axis=1, kind="stable")
    choices = order[:, : op.used]
    chosen = np.take_along_axis(probabilities, choices, axis=1)
    total = np.maximum(chosen.sum(axis=1, keepdims=True), ops.LEAST_GAINS) if op.renormalise else 1
    gains = op.scale * chosen / total

    def backward(of_gains: Array) -> list[Array]:
        of_chosen, of_all, of_scores = of_gains, np.zeros_like(scores), np.zeros_like(scores)
        if op.renormalise:
            of_chosen = of_gains - np.vecdot(of_gains, chosen)[:, None] / total * (total > ops.LEAST_GAINS)
        np.put_along_axis(of_all, choices, op.scale * of_chosen / total, axis=1)
        if run.flips and op.used < scores.shape[1]:
            varied, of_keys = (probabilities, of_all) if op.sorts_probabilities else (scores, of_scores)
            costs = np.square(gains[:, -1]) * np.square(of_gains).mean(axis=1)
            of_keys += _flip_noise(keys, varied, order[:, op.used - 1 : op.used + 1], costs, run.flips)
        if op.sigmoid:
            return [of_scores + of_all * probabilities * (1 - probabilities)]
        return [of_scores + through_softmax(probabilities, of_all)]

    return Applied([choices, gains], backward)


def _routing_keys(op: ops.Route, probabilities: Array) -> Array:
    grouped = (probabilities + floats_or(op.bias, 0)).reshape(len(probabilities), op.groups, -1)
    order = np.argsort(-np.sort(grouped)[..., -2:].sum(axis=2), kind="stable")
    np.put_along_axis(grouped, order[:, op.groups_used :, None], -np.inf, axis=1)
    return grouped.reshape(probabilities.shape)


def _flip_noise(
    keys: Array, varied: Array, rivals: Array, costs: Array, random: np.random.Generator
) -> Array:
    """Draw a gradient for the keys whose square prices an error by the choices that it would change.

    `rivals` are each token's last choice and its runner-up, and `costs` the divergence if they swap. Errors
    of size s in both swap them with a chance of s / (√π gap), where gap is the mean between them.
    """
    last, runner_up = np.take_along_axis(keys, rivals, axis=1).T
    scale = (last - runner_up).mean() * _USUAL_ERROR * np.sqrt(np.pi * varied.var(axis=0).mean())
    noise = np.zeros_like(keys)
    if scale > 0:  # a single token has no variance
        pushes = np.sqrt(costs / scale) * random.choice((-1, 1), len(costs))
        np.put_along_axis(noise, rivals, pushes[:, None] * (1, -1), axis=1)
    return noise
