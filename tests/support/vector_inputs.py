"""Writers of vector files, and a small simulated field. Coordinates are metres east and south of its corner."""

import json

import numpy as np
import pyogrio.raw
import shapely
from affine import Affine
from rasterio.warp import transform as transform_points

from tests.support.builders import MAVIC_BANDS, make_identity_model, write_file, write_raster, write_rows
from tests.support.commands import run_cli

FIELD_CRS = "EPSG:32645"
PIXEL_SIZE = 0.25
FIELD_TRANSFORM = Affine(PIXEL_SIZE, 0, 500_000, 0, -PIXEL_SIZE, 4_600_000)
FIELD_SHAPE = (120, 160)
BAND_NAMES = [band.name for band in MAVIC_BANDS]


def project_geometry(geometry, crs="EPSG:4326"):
    """Return `geometry`, which is in metres east and south of the field's corner, in `crs`."""

    def project_points(points):
        return np.column_stack(transform_points(FIELD_CRS, crs, 500_000 + points[:, 0], 4_600_000 - points[:, 1]))

    return shapely.transform(geometry, project_points)


def simulate_reflectance():
    """Return crowns 5 m apart, whose SPAD is 100 times the red edge and rises by 0.5 for each metre east."""
    south, east = (np.indices(FIELD_SHAPE) + 0.5) * PIXEL_SIZE
    is_crown = np.hypot(east % 5 - 2.5, south % 5 - 2.5) < 1.8
    crown = np.array(np.broadcast_arrays(0.1, 0.03, (25 + east / 2) / 100, 0.7))
    return np.where(is_crown, crown, np.reshape([0.13, 0.19, 0.22, 0.25], (4, 1, 1))).astype(np.float32)


def write_mapped_field(directory, crs=FIELD_CRS, transform=FIELD_TRANSFORM):
    """Write image.tif, model.onnx and map.tif."""
    image_path = write_raster(directory / "image.tif", simulate_reflectance(), BAND_NAMES, crs=crs, transform=transform)
    model_path = write_file(make_identity_model("100 * rededge"), directory / "model.onnx")
    run_cli("map", image_path, model=model_path, light="panel", support=0, out=directory / "map.tif")
    return directory


def write_layer(path, geometries, crs="EPSG:4326", layer=None, encoding=None, **columns):
    """Write or add a layer. `geometries` are in `crs` already."""
    fields = [np.array(values, object) for values in columns.values()]
    options = {"crs": crs, "layer": layer, "encoding": encoding, "geometry_type": "Unknown"}
    pyogrio.raw.write(path, shapely.to_wkb(geometries), fields, list(columns), **options)
    return path


def write_features(path, geometries, names=None):
    """Write GeoJSON with the rings exactly as given. A geometry may be a dict."""
    properties = [{"name": name} for name in names] if names else [{}] * len(geometries)
    features = [
        {"type": "Feature", "properties": values, "geometry": getattr(geometry, "__geo_interface__", geometry)}
        for geometry, values in zip(geometries, properties, strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), "utf-8")
    return path


def write_wkt_table(path, geometries, names):
    return write_rows(path, ["name", "wkt"], zip(names, shapely.to_wkt(geometries, -1), strict=True))


def _format_kml_geometry(geometry):
    def format_coordinates(part):
        return f"<coordinates>{' '.join(f'{x},{y},0' for x, y in part.coords)}</coordinates>"

    if geometry.geom_type == "MultiPolygon":
        return f"<MultiGeometry>{''.join(map(_format_kml_geometry, geometry.geoms))}</MultiGeometry>"
    if geometry.geom_type != "Polygon":
        return f"<{geometry.geom_type}>{format_coordinates(geometry)}</{geometry.geom_type}>"
    rings = [("outerBoundaryIs", geometry.exterior), *(("innerBoundaryIs", ring) for ring in geometry.interiors)]
    content = "".join(f"<{tag}><LinearRing>{format_coordinates(ring)}</LinearRing></{tag}>" for tag, ring in rings)
    return f"<Polygon>{content}</Polygon>"


def write_kml(path, **folders):
    """Write a KML file. Each keyword is a Folder element, whose value maps placemark names to geometries in degrees."""
    content = ""
    for folder_name, placemarks in folders.items():
        content += f"<Folder><name>{folder_name}</name>"
        for name, geometry in placemarks.items():
            content += f"<Placemark><name>{name}</name>{_format_kml_geometry(geometry)}</Placemark>"
        content += "</Folder>"
    path.write_text(f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{content}</Document></kml>', "utf-8")
    return path


def format_line_string(ring, type_code):
    points = "".join(f'<PNT A="2" C="{latitude}" D="{longitude}"/>' for longitude, latitude in ring.coords)
    return f'<LSG A="{type_code}">{points}</LSG>'


def format_polygons(geometry, type_code=1):
    """Return a PLN element for each part of `geometry`, which is in degrees."""
    return "".join(
        f'<PLN A="{type_code}">{format_line_string(part.exterior, 1)}'
        f"{''.join(format_line_string(ring, 2) for ring in part.interiors)}</PLN>"
        for part in shapely.get_parts(geometry)
    )


def format_partfields(contents):
    """Return a PFD element for each field. `contents` maps its name to the XML of its child elements."""
    return "".join(
        f'<PFD A="PFD{number}" C="{name}" D="0">{content}</PFD>'
        for number, (name, content) in enumerate(contents.items(), 1)
    )


def write_task_data(directory, content):
    """Write TASKDATA/TASKDATA.XML under `directory`, and return its path."""
    path = directory / "TASKDATA" / "TASKDATA.XML"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'<ISO11783_TaskData VersionMajor="4" VersionMinor="3">{content}</ISO11783_TaskData>', "utf-8")
    return path
