"""Plot outlines, and the vector files that hold them."""

import numpy as np
import pyogrio.raw
import shapely
from rasterio.warp import transform_geom

from tests.support.builders import UTM_PROFILE
from tests.support.fields import make_utm_box


def make_pixel_box(left, top, right, bottom):
    """Return a box in UTM metres, from its edges in the pixels of `UTM_PROFILE`."""
    return shapely.box(*UTM_PROFILE["transform"] @ (left, bottom), *UTM_PROFILE["transform"] @ (right, top))


def write_plots(path, shapes, crs=UTM_PROFILE["crs"], file_crs="EPSG:4326"):
    """Write `shapes`, a dict from plot id to geometry in `crs`, as a vector file in `file_crs`, and return `path`."""
    geometries = [shapely.geometry.shape(transform_geom(crs, file_crs, shape)) for shape in shapes.values()]
    id_column = np.array(list(shapes), object)
    pyogrio.raw.write(path, shapely.to_wkb(geometries), [id_column], ["Plot"], crs=file_crs, geometry_type="Unknown")
    return path


# Four adjacent strips of 50 pixel columns. The last id looks like a spreadsheet formula.
STRIP_PLOTS = {
    name: make_pixel_box(50 * index, 20, 50 * index + 50, 120)
    for index, name in enumerate(["rich", "ramp", "odd", "=sparse"])
}
# Squares of 8 m on the simulated row crop. p16-11 is centred on its pale patch.
SQUARE_PLOTS = {f"p{x}-{y}": make_utm_box(x, y, x + 8, y + 8) for x in range(16, 70, 12) for y in range(11, 50, 12)}
