"""Selection of the fastest engine whose results match those of ONNX Runtime."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import onnx

from edge_runtime.core.errors import ModelError
from edge_runtime.model.engines.hybrid import KernelEngine, find_kernel_nodes
from edge_runtime.model.engines.linear import LinearEngine
from edge_runtime.model.engines.neighbours import NearestNeighbours
from edge_runtime.model.engines.onnx_runtime import CPU_PROVIDER
from edge_runtime.model.file import ModelFile

_PROBE_COUNT = 300
# The float32 rounding that is tolerated, as fractions of the largest magnitude and of the SD of the expected values.
_MAGNITUDE_TOLERANCE = 2e-5
_SD_TOLERANCE = 2e-4


class Engine(Protocol):
    """The interface of an evaluator of a model's graph."""

    name: str

    def predict(self, columns: np.ndarray) -> np.ndarray:
        """Return the estimate of each sample of the float32 (feature, sample) `columns`."""


def _iter_candidate_engines(graph: onnx.ModelProto, providers: Sequence[str]) -> Iterator[tuple[Engine, bool]]:
    """Yield (engine, allows_fallback) for each engine that can run `graph`, fastest first.

    `allows_fallback` is true if rounding can explain a mismatch, so that the next engine should be tried.
    """
    if list(providers) == [CPU_PROVIDER]:
        if linear := LinearEngine.from_graph(graph):
            yield linear, True
        neighbours = NearestNeighbours.find_in_graph(graph)
        engine = KernelEngine(graph, providers, neighbours, allows_network=True)
        if engine.has_kernels:
            yield engine, True
        if neighbours and engine.network:
            yield KernelEngine(graph, providers, neighbours), True
    if find_kernel_nodes(graph):
        yield KernelEngine(graph, providers), False


def select_fastest_engine(file: ModelFile, reference: Engine, providers: Sequence[str]) -> Engine:
    """Return the fastest engine that matches `reference` on random features from the domain, or `reference` itself.

    ModelError is raised if the tree kernel does not match, since rounding cannot explain that.
    """
    domain = file.card.domain
    probes = np.random.default_rng(0).uniform(domain.low, domain.high, (_PROBE_COUNT, len(domain.low)))
    probes = probes.T.astype(np.float32, order="C")
    for engine, allows_fallback in _iter_candidate_engines(file.graph, providers):
        if isinstance(engine, KernelEngine):
            engine.move_to_thresholds(probes)
        mismatch = compute_mismatch(engine.predict(probes), reference.predict(probes))
        if not mismatch:
            return engine
        if not allows_fallback:
            raise ModelError(f"the tree kernel differs from ONNX Runtime by {mismatch:.3g}; set engine to onnxruntime")
    return reference


def compute_mismatch(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference between `actual` and `expected`, or 0 if float32 rounding explains it."""
    max_difference = float(np.nan_to_num(np.abs(actual - expected), nan=np.inf).max())
    tolerance = _MAGNITUDE_TOLERANCE * float(np.abs(expected).max()) + _SD_TOLERANCE * float(np.std(expected))
    return max_difference if max_difference > tolerance else 0.0
