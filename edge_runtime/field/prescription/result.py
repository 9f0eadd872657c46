"""A prescription: for each block of a map, machine cells with their rates."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.features import shapes

from edge_runtime.core.diagnostics import Diagnostic, format_diagnostics
from edge_runtime.core.geodesy import apply_affine
from edge_runtime.core.scene import Grid
from edge_runtime.field.options import PrescriptionOptions

SQUARE_METRES_PER_HECTARE = 10_000
MIN_POLYGON_CELLS = 1e-6  # a smaller polygon is a rounding error of an intersection


class RateClass(NamedTuple):
    """The area that gets one rate."""

    rate: float
    hectares: float
    is_fallback: bool


class RatePolygon(NamedTuple):
    """Adjacent cells of one rate, clipped to their block. `outline` is in the (column, row) of the block's grid."""

    outline: shapely.Geometry
    rate: float
    is_fallback: bool


@dataclass(frozen=True)
class BlockPrescription:
    """The rates of one block.

    Attributes
    ----------
    name : str
        Such as "block 2".
    grid : Grid
        The machine cells, in a projected CRS in metres and rotated to follow the rows.
    outline : shapely geometry
        The block, in the (column, row) of `grid`.
    rates : ndarray
        Of each cell. NaN outside `outline`.
    is_fallback : ndarray of bool
        Where the map set no rate.
    basis : str
        What the rates were derived from, such as the reference and the dead band.
    """

    name: str
    grid: Grid
    outline: shapely.Geometry
    rates: np.ndarray
    is_fallback: np.ndarray
    basis: str

    @cached_property
    def polygons(self) -> list[RatePolygon]:
        """Polygons that cover the block once."""
        is_inside = np.isfinite(self.rates)
        levels, level_indices = np.unique(np.nan_to_num(self.rates), return_inverse=True)
        labels = (2 * level_indices + self.is_fallback).astype(np.int32)
        regions = list(shapes(labels, is_inside, transform=Affine.translation(0, 1e-9)))
        outlines = shapely.make_valid(np.array([shapely.geometry.shape(shape) for shape, _ in regions], object))
        shapely.prepare(self.outline)
        crosses_edge = ~shapely.contains(self.outline, outlines)
        outlines[crosses_edge] = shapely.intersection(outlines[crosses_edge], self.outline)
        return [
            RatePolygon(part, float(levels[int(label) // 2]), bool(label % 2))
            for outline, (_, label) in zip(outlines, regions, strict=True)
            for part in shapely.get_parts(shapely.get_parts(outline))
            if part.area > MIN_POLYGON_CELLS
        ]

    @property
    def classes(self) -> list[RateClass]:
        """From the highest rate to the lowest, and then the fallback."""
        cell_hectares = (self.grid.pixel_size or 0) ** 2 / SQUARE_METRES_PER_HECTARE
        return _sum_classes(
            [RateClass(rate, outline.area * cell_hectares, is_fallback) for outline, rate, is_fallback in self.polygons]
        )

    def convert_to_metres(self, outlines: Any) -> Any:
        """Return shapes in the (column, row) of `grid`, in its CRS."""
        assert self.grid.transform is not None
        return apply_affine(outlines, self.grid.transform)


@dataclass(frozen=True)
class Prescription:
    """The blocks of a map, whose grids share one CRS. Ground outside every block gets nothing."""

    blocks: list[BlockPrescription]
    options: PrescriptionOptions
    diagnostics: tuple[Diagnostic, ...]

    @property
    def notes(self) -> list[str]:
        """The message of each diagnostic."""
        return list(format_diagnostics(self.diagnostics))

    @property
    def classes(self) -> list[RateClass]:
        """Of all blocks together, from the highest rate to the lowest, and then the fallback."""
        return _sum_classes([rate_class for block in self.blocks for rate_class in block.classes])

    @property
    def total(self) -> float:
        """The amount of product, in kg or L."""
        return _sum_product(self.classes)

    def format_summary(self) -> str:
        """Return each block's rates with their areas, and the total product."""
        lines = []
        for block in self.blocks:
            lines.append(self.describe_block(block))
            for _, rate_classes in groupby(block.classes, self._get_line_key):
                lines.append(f"  {self._describe_rates(list(rate_classes))}")
        return "\n".join([*lines, self.describe_total()])

    def describe_block(self, block: BlockPrescription) -> str:
        """Return one line with the product, area and basis of `block`."""
        return f"{block.name}: {self._format_product(block.classes)}; {block.basis}"

    def describe_total(self) -> str:
        """Return one line with the product and area of all blocks."""
        return f"total: {self._format_product(self.classes)}"

    def _get_line_key(self, rate_class: RateClass) -> RateClass | None:
        """Return None for the rates between a rule's least and full rate, which share one line."""
        min_rate = self.options.least_rate or 0
        is_intermediate = min_rate < rate_class.rate < (self.options.full_rate or 0)
        return None if is_intermediate and not rate_class.is_fallback else rate_class

    def _describe_rates(self, classes: list[RateClass]) -> str:
        """Describe `classes`, which are in descending order of rate."""
        hectares = sum(rate_class.hectares for rate_class in classes)
        text = f"{classes[0].rate:g} {self.options.unit} on {hectares:.3g} ha"
        if len(classes) > 1:
            return f"{classes[-1].rate:g} to {text}, {_sum_product(classes) / hectares:.3g} on average"
        return f"{text} (the fallback)" if classes[0].is_fallback else text

    def _format_product(self, classes: list[RateClass]) -> str:
        amount = _sum_product(classes)
        decimals = 1 if amount < 100 else 0
        hectares = sum(rate_class.hectares for rate_class in classes)
        return f"{amount:,.{decimals}f} {self.options.unit.removesuffix('/ha')} on {hectares:.3g} ha"


def _sum_classes(classes: list[RateClass]) -> list[RateClass]:
    areas: dict[tuple[bool, float], float] = {}
    for rate, hectares, is_fallback in classes:
        areas[is_fallback, rate] = areas.get((is_fallback, rate), 0) + hectares
    keys = sorted(areas, key=lambda key: (key[0], -key[1]))
    return [RateClass(rate, areas[is_fallback, rate], is_fallback) for is_fallback, rate in keys]


def _sum_product(classes: list[RateClass]) -> float:
    return sum(rate_class.rate * rate_class.hectares for rate_class in classes)
