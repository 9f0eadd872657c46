"""GeoJSON output."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely

type Feature = tuple[shapely.Geometry, Mapping[str, object]]

_COORDINATE_DECIMALS = 9  # of a degree: about 0.1 mm


def write_geojson(path: Path, features: Iterable[Feature]) -> None:
    """Write a FeatureCollection. Each of `features` is (shape in longitude and latitude or None, properties)."""
    path.write_text(_format_feature_collection(features), "utf-8")


def build_feature_collection(features: Iterable[Feature]) -> dict[str, Any]:
    """Return the FeatureCollection that `write_geojson` writes."""
    return dict(json.loads(_format_feature_collection(features)))


def _format_feature_collection(features: Iterable[Feature]) -> str:
    features = list(features)
    shapes = shapely.orient_polygons(np.array([shape for shape, _ in features], object))
    shapes[shapely.is_empty(shapes)] = None
    geometries = shapely.to_geojson(shapely.transform(shapes, lambda xy: xy.round(_COORDINATE_DECIMALS)))
    feature_texts = (
        f'{{"type": "Feature", "geometry": {geometry or "null"}, "properties": {json.dumps(dict(properties))}}}'
        for geometry, (_, properties) in zip(geometries, features, strict=True)
    )
    return f'{{"type": "FeatureCollection", "features": [{", ".join(feature_texts)}]}}'
