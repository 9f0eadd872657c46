"""Conversion between chlorophyll in µg/cm² and SPAD.

It follows Markwell, Osterman and Mitchell (1995): µmol/m² = 10 ^ (SPAD ^ 0.265).
"""

import math
import re
import unicodedata

import numpy as np

from trainer.export.graph import GraphBuilder

CONVERSION_NAME = "Markwell 1995"
_UG_CM2_PER_UMOL_M2 = 0.09  # µg/cm² in one µmol/m²
_EXPONENT = 0.265


def normalise_unit(unit: str) -> str:
    """Return a canonical spelling of `unit`, such as `ugcm2` for both `µg/cm²` and `ug cm-2`."""
    folded = unicodedata.normalize("NFKC", unit).casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[^a-z0-9%]", "", folded)


def from_spad(spad: np.ndarray) -> np.ndarray:
    """Convert `spad` to chlorophyll in µg/cm²."""
    return np.asarray(_UG_CM2_PER_UMOL_M2 * 10 ** (spad**_EXPONENT))


def to_spad(chlorophyll: np.ndarray) -> np.ndarray:
    """Convert `chlorophyll` in µg/cm² to SPAD. Values under 1 µmol/m² give 0."""
    return np.log10(np.maximum(chlorophyll / _UG_CM2_PER_UMOL_M2, 1)) ** (1 / _EXPONENT)


def add_spad_conversion(graph: GraphBuilder, chlorophyll_tensor: str) -> str:
    """Add the nodes of `to_spad` to `graph`, and return the name of their output."""
    micromoles = graph.add_node("Max", graph.add_node("Div", chlorophyll_tensor, _UG_CM2_PER_UMOL_M2), 1)
    log10_micromoles = graph.add_node("Div", graph.add_node("Log", micromoles), math.log(10))
    return graph.add_node("Pow", log10_micromoles, 1 / _EXPONENT)
