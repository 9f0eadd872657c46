"""The types of the Python API's arguments. They are structural, so a type checker needs no optional library."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Protocol

from edge_runtime.core.tabular import Tabular

type PathInput = str | PathLike[str]


class DataFrameLike(Protocol):
    """A data frame of pandas, Polars, PyArrow or another library that narwhals supports."""

    @property
    def columns(self) -> Any: ...


class GeoLike(Protocol):
    """A shapely geometry, a GeoDataFrame, or a result such as that of `find_trees`."""

    @property
    def __geo_interface__(self) -> Any: ...


class XarrayLike(Protocol):
    """An ``xarray.DataArray`` or ``xarray.Dataset``."""

    @property
    def coords(self) -> Any: ...

    @property
    def dims(self) -> Any: ...


type TableInput = PathInput | DataFrameLike | Tabular | Mapping[str, Any] | Iterable[Mapping[str, Any]]
type VectorInput = TableInput | GeoLike | Iterable[GeoLike] | Mapping[int, GeoLike]
