"""Options that describe plots, and how to find blocks, rows, trees and trial grids."""

from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PrivateAttr

from edge_runtime.core.errors import prefix_errors
from edge_runtime.core.input_types import VectorInput
from edge_runtime.core.strict_model import FilePath, make_option_field, validate_model
from edge_runtime.io.vector.options import VectorFileOptions, VectorOptions


class ZoneOptions(VectorOptions):
    """The plots of a map, and how to measure them. The options of ``spadmap zones``.

    Parameters
    ----------
    plots : path, data frame or geometries, optional
        A GeoJSON, GeoPackage, shapefile, KML, GPX, CSV or xlsx file, or the same in memory.
        Not needed for a map of leaves.
    id : str, optional
        The column that names each plot. By default, the column that tells the plots apart.
    below : float, optional
        The threshold, in the map's unit, for the fraction of plant pixels below it. By default, 33 for SPAD.
    reference : str, optional
        The well-fertilised crop: a plot's id, ``COLUMN=VALUE``, or a strip's file. By default, the best zones.
    buffer : float, optional
        The width in metres to exclude along each plot's edge.
    radius : float, optional
        The radius in metres of the zone around a point.
    layer, crs, encoding : str, optional
        The layer, CRS and text encoding of `plots`.

    Examples
    --------
    >>> plots = spadmap.ZoneOptions(plots=pd.read_csv("trees.csv"), id="tree", buffer=0.1)
    >>> len(spadmap.map_change(["map.tif", "later.tif"], plots=plots).series)
    72
    """

    plots: FilePath | None = make_option_field(
        "GeoJSON, GeoPackage, shapefile, KML, GPX, CSV or xlsx. Not needed for leaves.", "PATH"
    )
    id: str | None = make_option_field("Names each plot. Default: the column that tells the plots apart.", "FIELD")
    below: PositiveFloat | None = make_option_field(
        "Give the share of plant pixels below this. Default: 33 for SPAD.", "NUMBER"
    )
    reference: str | None = make_option_field(
        "What is well fertilised: a plot, COLUMN=VALUE, or a strip's file. Default: the best crop.", "PLOT"
    )
    buffer: PositiveFloat | None = make_option_field("Leave out this much along each plot's edge.", "METRES")
    _reference_path: Path | None = PrivateAttr(None)  # keeps a temporary file that `reference` names

    if TYPE_CHECKING:  # the fields' own types are those after validation

        def __init__(
            self,
            *,
            plots: VectorInput | None = ...,
            id: str | None = ...,
            below: float | None = ...,
            reference: str | None = ...,
            buffer: float | None = ...,
            radius: float | None = ...,
            crs: str | int | None = ...,
            layer: str | None = ...,
            encoding: str | None = ...,
        ) -> None: ...

    @classmethod
    def from_argument(cls, plots: ZoneOptions | VectorInput | None) -> ZoneOptions:
        """Return `plots` if it is a `ZoneOptions`, or else the default options for those plots."""
        return plots if isinstance(plots, ZoneOptions) else validate_model(cls, {"plots": plots})

    def with_reference(self, reference: VectorInput | int | None) -> ZoneOptions:
        """Return a copy whose reference is a plot's id, COLUMN=VALUE, a file or geometries. None changes nothing."""
        if reference is None:
            return self
        if isinstance(reference, str | Integral):
            return self.model_copy(update={"reference": str(reference)})
        from edge_runtime.io.in_memory import to_input_path  # too slow to load for --help

        with prefix_errors("reference"):
            path = to_input_path(reference, "reference")
        options = self.model_copy(update={"reference": str(path)})
        options._reference_path = path
        return options


class BlockOptions(VectorFileOptions):
    """The options of ``spadmap plots --blocks``."""

    boundary: FilePath | None = make_option_field(
        "Its polygons are the blocks. Default: found from roads and rows.", "FILE"
    )
    weeds: Literal["auto", "keep"] | None = make_option_field(
        "In an image, keep counts the vegetation between crowns or rows as crop. Default: auto."
    )
    cloud_shadow: Literal["auto", "keep"] | None = make_option_field(
        "In an image, keep takes a wide shadow as it is. Default: auto."
    )


class _PlantingOptions(BlockOptions):
    previous: FilePath | None = make_option_field("Trees or row segments found earlier, whose ids are kept.", "FILE")


class RowOptions(_PlantingOptions):
    """The options of ``spadmap plots --rows``."""

    segment: PositiveFloat = make_option_field(
        "Cut the rows into segments about this long. Default: 5.", "METRES", 5.0, ge=0.5
    )


class TreeOptions(_PlantingOptions):
    """The options of ``spadmap plots --trees``."""

    spacing: PositiveFloat | None = make_option_field(
        "Cut a hedge, whose crowns do not show, into trees this far apart.", "METRES"
    )


class GridOptions(VectorOptions):
    """The options of ``spadmap plots --grid``."""

    corners: FilePath = make_option_field(
        "The trial's four corners, from plot 1 to the end of its row and on.", "FILE", ...
    )
    buffer: PositiveFloat | None = make_option_field("Leave out this much along each plot's edge.", "METRES")
    design: FilePath | None = make_option_field("A table with each plot's row and column, or its number.", "TABLE")
    id: str | None = make_option_field(
        "The design's column of plot numbers, or its ROW,COLUMN columns. Default: found from the table.", "COLUMNS"
    )
    serpentine: bool = make_option_field("Number every second row backwards.", default=False)
