"""Writes a scene as calibrated bands, with the tags from which it is read back as the same scene."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from rasterio.io import DatasetWriter

from edge_runtime.core.progress import track_progress
from edge_runtime.core.scene import Scene, require_reflectance
from edge_runtime.core.windows import Window, map_threaded
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.io.raster.cog import write_cog
from edge_runtime.sensors.orthomosaic import METADATA_TAG, SOURCE_TAG, CalibrationRecord
from edge_runtime.sensors.overlaps_tag import build_overlap_tags


def write_reflectance(
    scene: Scene,
    path: Path,
    threads: int | None = None,
    *,
    keeps_source: bool = False,
    on_window: Callable[[Window, Sequence[int], np.ndarray], None] | None = None,
    build_sidecar_files: Callable[[], Mapping[str, bytes]] = dict,
) -> None:
    """Write `scene` as a float32 GeoTIFF with its bands in wavelength order, either all files or none.

    Parameters
    ----------
    scene : Scene
        Its metadata and overlaps are stored in tags.
    path : Path
        The output file.
    threads : int, optional
        The number of worker threads.
    keeps_source : bool
        Whether the scene that is read back has the name of `scene`. By default, it has that of the file.
    on_window : callable, optional
        Called in a worker thread with each window, its band indices and its values.
    build_sidecar_files : callable, optional
        Called after the last window. It returns the contents of the files to write beside `path`, by file name.
    """
    require_reflectance(scene)
    band_order = sorted(range(len(scene.bands)), key=lambda band: scene.bands[band].centre)
    windows = scene.make_windows(len(band_order))

    def read_block(window: Window) -> tuple[Window, np.ndarray]:
        values = scene.read_window(window, band_order)
        if on_window:
            on_window(window, band_order, values)
        return window, values

    blocks = map_threaded(read_block, windows, threads)

    def write_metadata(dataset: DatasetWriter) -> None:
        record = CalibrationRecord.from_scene(scene, band_order)
        dataset.update_tags(
            **{METADATA_TAG: record.model_dump_json()}, **build_overlap_tags(scene.overlaps, band_order)
        )
        if keeps_source:
            dataset.update_tags(**{SOURCE_TAG: scene.metadata.source})
        for band_number, band in enumerate((scene.bands[index] for index in band_order), 1):
            dataset.set_band_description(band_number, band.name or str(band))
            if band.wavelength:
                dataset.update_tags(band_number, wavelength=band.wavelength, wavelength_units="nm")
            if band.fwhm:
                dataset.update_tags(band_number, fwhm=band.fwhm)

    with stage_outputs(path.parent) as temp_directory:
        write_cog(
            temp_directory / path.name,
            scene.grid,
            len(band_order),
            track_progress(blocks, len(windows), "calibrating"),
            write_metadata,
            threads,
        )
        for name, content in build_sidecar_files().items():
            (temp_directory / name).write_bytes(content)
