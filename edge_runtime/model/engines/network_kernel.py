"""Evaluates a feed-forward network on one vector of samples at a time, so that its intermediates stay in the L1 cache.

A *plane* is one value per sample. The first planes are the inputs minus their centres. Each layer then adds the plane
``sum(unit_weight * activation(offset + sum(term_weight * earlier plane)))``, and the last plane is the estimate. An RBF
sum, a hidden layer with its output and a squared norm are each one layer.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_inner_kernel, compile_kernel
from edge_runtime.core.vectors import (
    FLOAT_LANE_COUNT,
    allocate_aligned,
    broadcast_float,
    clip_negative,
    compute_exp2,
    compute_log2,
    load_floats,
    multiply_add,
    store_vector,
)

_TANH_EXPONENT_GAIN = 2 / np.log(2)  # tanh(x) = 1 - 2 / (2 ** (gain * x) + 1)


class Activation(IntEnum):
    """The function that a layer applies to each of its units."""

    IDENTITY = 0
    SQUARE = 1
    EXP2 = 2
    LOG2 = 3
    TANH = 4
    RELU = 5


class Network(NamedTuple):
    """The layers, their units and the units' non-zero terms, as flat arrays. The floats are float32."""

    centres: np.ndarray  # per input
    activations: np.ndarray  # per layer
    unit_starts: np.ndarray  # each layer's first unit, then the number of units
    unit_offsets: np.ndarray
    unit_weights: np.ndarray
    term_starts: np.ndarray  # each unit's first term, then the number of terms
    term_planes: np.ndarray
    term_weights: np.ndarray

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Return the estimate of each sample of the float32 (input, sample) `inputs`, whose rows are contiguous."""
        sample_count = inputs.shape[1]
        estimates = np.empty(sample_count + FLOAT_LANE_COUNT, np.float32)
        planes = allocate_aligned((len(self.centres) + len(self.activations)) * FLOAT_LANE_COUNT, np.float32)
        planes[:] = 0
        _evaluate_network(self, np.ascontiguousarray(inputs, np.float32), planes, estimates)
        return estimates[:sample_count]


@compile_inner_kernel
def _compute_tanh(values: Any) -> Any:
    """Return the hyperbolic tangent of each lane of `values`, to within 3e-7."""
    one = broadcast_float(1)
    return one - broadcast_float(2) / (compute_exp2(broadcast_float(_TANH_EXPONENT_GAIN) * values) + one)


@compile_kernel
def _evaluate_network(network: Network, inputs: np.ndarray, planes: np.ndarray, estimates: np.ndarray) -> None:
    """Fill `estimates`, which has room for a whole number of vectors."""
    input_count, sample_count = inputs.shape
    for first in range(0, sample_count, FLOAT_LANE_COUNT):
        for plane in range(input_count):
            samples = inputs[plane, first:]
            if len(samples) < FLOAT_LANE_COUNT:  # the other lanes keep earlier values, and their results are discarded
                for i in range(len(samples)):
                    planes[plane * FLOAT_LANE_COUNT + i] = samples[i] - network.centres[plane]
            else:
                store_vector(planes, plane, load_floats(samples, 0) - broadcast_float(network.centres[plane]))
        for layer in range(len(network.activations)):
            activation = network.activations[layer]
            total = broadcast_float(0)
            for unit in range(network.unit_starts[layer], network.unit_starts[layer + 1]):
                value = broadcast_float(network.unit_offsets[unit])
                for term in range(network.term_starts[unit], network.term_starts[unit + 1]):
                    weight = broadcast_float(network.term_weights[term])
                    value = multiply_add(weight, load_floats(planes, network.term_planes[term]), value)
                if activation == Activation.EXP2:
                    value = compute_exp2(value)
                elif activation == Activation.SQUARE:
                    value = value * value
                elif activation == Activation.TANH:
                    value = _compute_tanh(value)
                elif activation == Activation.LOG2:
                    value = compute_log2(value)
                elif activation == Activation.RELU:
                    value = clip_negative(value)
                total = multiply_add(broadcast_float(network.unit_weights[unit]), value, total)
            store_vector(planes, input_count + layer, total)
        store_vector(
            estimates, first // FLOAT_LANE_COUNT, load_floats(planes, input_count + len(network.activations) - 1)
        )
