"""Infers how a stitched image was calibrated. Values from 0 to 1 do not imply a panel, and no stitcher records one."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.diagnostics import DiagnosticType, Severity
from edge_runtime.core.scene import Scene, SceneMetadata
from edge_runtime.sensors.cameras.dji import MAKER as DJI
from edge_runtime.sensors.radiometry.odm import (
    CalibrationEvidence,
    PixelQuantity,
    is_odm_mosaic,
    is_original_product,
    read_calibration_evidence,
)

_REMEDY = "stitch again with --radiometric-calibration camera+sun, or map the raw captures"
_REFUSALS = {
    PixelQuantity.RADIANCE: f"it holds radiance, not reflectance: {{reason}}; if there was a light sensor, {_REMEDY}",
    PixelQuantity.COUNTS: (
        f"it holds raw counts: {{reason}}; {_REMEDY}. If the frames were calibrated before, give --light"
    ),
    PixelQuantity.AMBIGUOUS: (
        "it may hold radiance or reflectance: {reason}; give --light sensor if the frames have the irradiance of a "
        f"DLS 2 or a DJI camera, or else {_REMEDY}"
    ),
}

POSSIBLE_RADIANCE = DiagnosticType(
    "possible-radiance",
    Severity.CAUTION,
    "ODM's log.json and images.json are not beside this mosaic, so it may hold radiance and not reflectance; give "
    "the project's directory, or --light sensor if the frames are from DJI or a DLS 2, or ODM ran with camera+sun",
)


def infer_calibration_metadata(scene: Scene, light: str, pixels: np.ndarray, tags: Mapping[str, str]) -> SceneMetadata:
    """Return the scene's metadata with its radiometry, from `light` and the stitcher's files.

    Parameters
    ----------
    scene : Scene
        A raster or cube whose values are in the range of reflectance.
    light : str
        The value of `--light`.
    pixels : ndarray of shape (band, pixel)
        A fixed sample of the scene, from which an image of unstated calibration gets its fingerprint.
    tags : mapping
        The GDAL metadata of its first file.

    Returns
    -------
    SceneMetadata
        If the values are not reflectance, `radiometry` is `counts` and `calibration` is the error message.
    """
    path = scene.files[0]
    cautions = tuple(caution for caution in scene.metadata.cautions if caution.code != POSSIBLE_RADIANCE.code)
    metadata = replace(scene.metadata, cautions=cautions)
    evidence = (
        read_calibration_evidence(path, is_dji=_has_dji_bands(scene.bands)) if is_odm_mosaic(path, tags) else None
    )
    if evidence and _is_refused(evidence, light, is_original=is_original_product(path)):
        refusal = _REFUSALS[evidence.quantity].format(reason=evidence.reason)
        return replace(metadata, radiometry="counts", calibration=refusal)
    if light == "sensor":
        return replace(metadata, radiometry="sensor-only", calibration="light sensor, as supplied")
    if light == "panel" or metadata.close_range:  # a close-range image implies a white reference
        return replace(metadata, radiometry="reflectance", calibration="as supplied")
    if evidence and evidence.quantity is PixelQuantity.REFLECTANCE:
        return replace(metadata, radiometry="sensor-only", calibration="by ODM, which uses no panel")
    if evidence:
        metadata = replace(metadata, cautions=(*metadata.cautions, POSSIBLE_RADIANCE()))
    fingerprint = hashlib.sha256(np.sort(pixels, axis=0).tobytes()).hexdigest()[:12]
    return replace(metadata, radiometry="unstated", calibration="not stated", fingerprint=f"image-{fingerprint}")


def _is_refused(evidence: CalibrationEvidence, light: str, *, is_original: bool) -> bool:
    """Return whether to reject the mosaic. `--light` overrides `evidence`, except for radiance in ODM's own file."""
    if evidence.quantity is PixelQuantity.RADIANCE and is_original:
        return True
    return light == "auto" and evidence.quantity in _REFUSALS


def _has_dji_bands(bands: Sequence[Band]) -> bool:
    """Return whether `bands` are a DJI camera's.

    Without wavelengths, a mosaic with no blue band is taken as a Mavic 3M's, since every MicaSense camera has one.
    """
    wavelengths = {band.wavelength for band in bands}
    if wavelengths == {None}:
        return all(band.name != "blue" for band in bands)
    return any(wavelengths <= {centre for centre, _ in camera} for camera in DJI.cameras.values())
