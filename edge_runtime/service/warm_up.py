"""Runs every compiled kernel once on synthetic pixels, so that no capture waits for the compiler."""

import importlib
import tempfile
from pathlib import Path

import cv2
import numpy as np
import shapely
import tifffile

from edge_runtime.core.bands import Band
from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.resampling import compute_area_means
from edge_runtime.core.windows import Window
from edge_runtime.features.formula import Channel
from edge_runtime.features.leaf_channels import LeafChannels
from edge_runtime.features.plant_channels import ChannelPatch
from edge_runtime.features.projection import DenseMatrix
from edge_runtime.features.shade import ShadeCorrection
from edge_runtime.features.spectra import BandMixer, Smoothing
from edge_runtime.features.texture import STATISTICS, TextureSettings, compute_textures
from edge_runtime.features.window_means import fill_window_means
from edge_runtime.flight.bilinear_field import BilinearField
from edge_runtime.flight.keypoints import DIRECTION_COUNT, find_nearest_descriptors
from edge_runtime.flight.surface import Surface
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.stride import sample_strided_pixels
from edge_runtime.model.applicability import Applicability
from edge_runtime.model.estimator import Estimator
from edge_runtime.model.model import Model
from edge_runtime.sensors.alignment.aligner import Aligner
from edge_runtime.sensors.cameras.frame import Frame, Lens, RadiometricResponse
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.cubes.scene import open_cube
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.map_files import map_images
from edge_runtime.zones.zone_sums import measure_outlines

_LEAF_REFLECTANCES = {560: 0.1, 650: 0.04, 730: 0.3, 860: 0.5}  # by wavelength in nm
_IMAGE_SIZE = 160
_ENVI_DATA_TYPES = {"<f4": 4, "<u2": 12}
_CUBE_SCALE = 10_000


def warm_up_kernels(model: Model | None, work_directory: Path) -> None:
    """Compile or load the kernels that mapping with `model` uses. Temporary files go under `work_directory`."""
    pattern = cv2.blur(np.random.default_rng(0).uniform(0.5, 1.5, (_IMAGE_SIZE, _IMAGE_SIZE)), (3, 3))
    reflectances = np.multiply.outer(list(_LEAF_REFLECTANCES.values()), pattern).astype(np.float32)
    with tempfile.TemporaryDirectory(dir=work_directory) as temp_directory:
        _warm_up_readers(reflectances, Path(temp_directory))
    window = Window.from_shape(pattern.shape)
    ones = np.ones(len(reflectances), np.float32)
    BilinearField(reflectances, (0.0, 0.0), 1.0).read_plane(window)
    Surface.from_height(0.0).sample_heights(np.zeros(2))
    find_nearest_descriptors(*np.zeros((2, 2, DIRECTION_COUNT), np.uint8))
    importlib.import_module("scipy.sparse.csgraph")  # which loads the sparse solver too
    ShadeCorrection((1, 1), (1, 1), ones, ones).correct_bands(reflectances.copy(), reflectances[0])
    cube_bands = [Band(wavelength=wavelength) for wavelength in range(500, 600, 2)]
    BandMixer([Channel("R", 555)], {}, Smoothing(), cube_bands).mix_bands(reflectances[:2])
    compute_textures(reflectances[0], "", TextureSettings(ranges={"": (0, 1)}), STATISTICS)
    compute_area_means(lambda _: reflectances, window.shape, Window(0, 2, 0, 2), factor=2.0, min_valid_fraction=0.0)
    rasterise_polygon(shapely.box(0, 0, 9, 9), window)
    plant_mask = reflectances[0] > 0
    means = np.empty((1, plant_mask.size), np.float32)
    row_indices = np.zeros(1, int)
    fill_window_means(reflectances[:1], plant_mask, plant_mask, window, 0, means, row_indices, plant_mask)
    sample_strided_pixels(
        ChannelPatch(reflectances, reflectances, plant_mask, plant_mask, plant_mask), window, radius=1, stride=3
    )
    for active_model in filter(None, [model, Model.load("leaf-chlorophyll")]):
        warm_up_model(active_model)


def warm_up_model(model: Model) -> None:
    """Run `model` on a few synthetic samples, which compiles its engine."""
    estimator = Estimator(model, (), is_ranking=False, is_leaves=True, is_masked=True)
    estimator.predict_table(np.ones((estimator.evidence_reader.inputs.table_row_count, 4), np.float32), Applicability())


def _warm_up_zones(map_file: MapFile) -> None:
    """Measure all of `map_file` as one zone."""
    outlines = np.array([shapely.box(0, 0, *map_file.grid.shape[::-1])])
    with map_file.open_dataset() as dataset:
        (measurement,) = measure_outlines(dataset, outlines, threshold=0, paler_bound=0)
    assert measurement.sums.plant_count, "the synthetic image has no plant pixels"


def _warm_up_cubes(reflectances: np.ndarray, directory: Path) -> None:
    """Write `reflectances` as a cube of each common data type, and read it as a scan of leaves."""
    inputs = Model.load("mavic3m").card.inputs
    for dtype, data_type in _ENVI_DATA_TYPES.items():
        (_CUBE_SCALE * reflectances).astype(dtype).tofile(directory / f"cube-{data_type}.raw")
        header = {
            "samples": _IMAGE_SIZE,
            "lines": _IMAGE_SIZE,
            "bands": len(reflectances),
            "data type": data_type,
            "interleave": "bsq",
            "byte order": 0,
            "wavelength": f"{{{','.join(map(str, _LEAF_REFLECTANCES))}}}",
        }
        header_path = directory / f"cube-{data_type}.hdr"
        header_path.write_text("\n".join(["ENVI", *(f"{key} = {value}" for key, value in header.items())]), "utf-8")
        scene = open_cube(header_path, InputOptions(scale=_CUBE_SCALE))
        LeafChannels(scene, inputs, radius=1).read_patch(Window.from_shape(scene.grid.shape))
    DenseMatrix(np.ones((1, 1)), np.zeros(1)).fill_product(reflectances[0], np.empty_like(reflectances[0, :1]))


def _warm_up_readers(reflectances: np.ndarray, directory: Path) -> None:
    """Write `reflectances` as an orthomosaic, a cube and a raw capture, and run the reader of each."""
    tifffile.imwrite(directory / "mosaic.tif", reflectances, photometric="minisblack", planarconfig="separate")
    (map_file,) = map_images(
        directory / "mosaic.tif",
        directory / "map.tif",
        None,
        InputOptions(bands=",".join(map(str, _LEAF_REFLECTANCES))),
    )
    _warm_up_zones(map_file)
    _warm_up_cubes(reflectances, directory)
    frame_path = directory / "frame.tif"
    tifffile.imwrite(frame_path, (60_000 * reflectances[-1]).astype(np.uint16))
    response = RadiometricResponse(
        black_level=0.0,
        saturation=65535.0,
        gain=1.0,
        row_slope=0.0,
        centre=(0.0, 0.0),
        radial=np.zeros(6),
        radial_divides=False,
        surface=np.ones((1, 1)),
    )
    frames = (
        Frame(
            path=frame_path,
            camera="",
            serial="",
            capture_id="",
            capture_name="",
            band=Band(wavelength=wavelength),
            band_count=2,
            shape=(_IMAGE_SIZE, _IMAGE_SIZE),
            time=None,
            response=response,
            irradiance=None,
            is_level_known=True,
            lens=Lens(fx=_IMAGE_SIZE / 2, fy=_IMAGE_SIZE / 2, cx=_IMAGE_SIZE / 2, cy=_IMAGE_SIZE / 2),
            from_rig=np.eye(3),
            pose=None,
        )
        for wavelength in (560, 650)
    )
    Aligner().measure_band_fits(Capture(tuple(frames)))
