"""A vector file cannot make GDAL read another file."""

import zipfile

import pytest
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.io.vector.geojson import write_geojson
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.io.vector.reader import VectorFile


@pytest.mark.parametrize("name", ["plots.geojson", "plots.kml", "plots.gpkg", "plots.zip"])
def test_virtual_data_source_is_refused_under_any_suffix(tmp_path, name):
    other_path = tmp_path / "other.geojson"
    write_geojson(other_path, [(shapely.box(0, 0, 1e-3, 1e-3), {"id": 1})])
    layer = f'<OGRVRTLayer name="other"><SrcDataSource>{other_path}</SrcDataSource></OGRVRTLayer>'
    content = f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>"
    path = tmp_path / name
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("plots.geojson", content)
    else:
        path.write_text(content, "utf-8")

    with pytest.raises(InputError, match="refers to another file"):
        VectorFile.from_path(path, VectorFileOptions())
