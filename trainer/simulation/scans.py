"""Simulated raw line scans of leaves, as ENVI."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from trainer.simulation.spectra import compute_leaf_reflectance

SCAN_WAVELENGTHS = np.round(397.3 + np.cumsum(np.linspace(4.6, 5.4, 110)), 2)
_ENVI_DATA_TYPES = {"u1": 1, "i2": 2, "f4": 4, "f8": 5, "u2": 12}


def write_envi(
    path: Path,
    values: np.ndarray,
    interleave: str = "bil",
    offset: int = 0,
    wavelengths: np.ndarray | None = SCAN_WAVELENGTHS,
    **entries: object,
) -> Path:
    """Write an ENVI data file and its header.

    Parameters
    ----------
    path : Path
        The data file. Its directory is created if necessary.
    values : ndarray of shape (band, line, sample)
        Its dtype sets the data type and the byte order.
    interleave : {"bil", "bip", "bsq"}
        The order of the axes in the file.
    offset : int
        The number of zero bytes before the data.
    wavelengths : ndarray or None
        In nm. With None, the header states none.
    **entries
        Further or replacement header entries. Underscores become spaces, and False omits an entry.

    Returns
    -------
    Path
        The header.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    axes = {"bil": (1, 0, 2), "bip": (1, 2, 0), "bsq": (0, 1, 2)}[interleave.lower()]
    path.write_bytes(bytes(offset) + values.transpose(axes).tobytes())
    header: dict[str, object] = dict(zip(("bands", "lines", "samples"), values.shape, strict=True)) | {
        "interleave": interleave,
        "data_type": _ENVI_DATA_TYPES[values.dtype.str[1:]],
        "byte_order": int(values.dtype.str[0] == ">"),
        "header_offset": offset,
        "wavelength": wavelengths is not None and "{\n" + ",\n".join(map(str, wavelengths)) + "}",
    }
    lines = [f"{key.replace('_', ' ')} = {value}" for key, value in (header | entries).items() if value is not False]
    path.with_suffix(".hdr").write_text("\n".join(["ENVI", *lines, ""]), "utf-8")
    return path.with_suffix(".hdr")


def simulate_leaf_scan(
    row_count: int = 2,
    column_count: int = 3,
    seed: int = 0,
    reflectance_model: Callable[[np.ndarray, np.ndarray], np.ndarray] = compute_leaf_reflectance,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Simulate a scan of a grid of leaves on a dark stage.

    Parameters
    ----------
    row_count, column_count : int
        The number of leaves along each axis.
    seed : int
        Selects the SPAD values and the texture.
    reflectance_model : callable
        Maps wavelengths and SPAD to reflectance, as `compute_leaf_reflectance` does.

    Returns
    -------
    reflectance : ndarray of shape (band, line, sample)
        At `SCAN_WAVELENGTHS`.
    pixel_spad : ndarray of shape (line, sample)
        NaN on the stage.
    leaf_spad : ndarray of shape (leaf,)
        In row-major order.
    """
    rng = np.random.default_rng(seed)
    cell_height = 36
    cell_width = 26
    leaf_spad = rng.uniform(20, 58, row_count * column_count)
    y, x = np.mgrid[: row_count * cell_height, : column_count * cell_width]
    # Each column is shifted vertically, as when leaves are laid out by hand.
    column_shifts = 3 * np.cos(x // cell_width * 2.0)
    is_leaf = np.hypot((y % cell_height - 18 + column_shifts) / 13, (x % cell_width - 13) / 9) < 1
    leaf_indices = y // cell_height * column_count + x // cell_width
    pixel_spad = leaf_spad[leaf_indices] + 4 * gaussian_filter(rng.normal(size=y.shape), 2)
    shading = 1 + (0.25 - 0.003 * pixel_spad) * gaussian_filter(rng.normal(size=y.shape), 0.7)
    reflectance = np.where(is_leaf, reflectance_model(SCAN_WAVELENGTHS, pixel_spad) * shading, 0.03)
    return gaussian_filter(reflectance, (0, 0.4, 0.4)), np.where(is_leaf, pixel_spad, np.nan), leaf_spad


def simulate_raw_counts(reflectance: np.ndarray, exposure: float = 10, seed: int = 0) -> np.ndarray:
    """Return the 12-bit counts of (band, line, sample) `reflectance`, under a halogen lamp that dims along the slit."""
    irradiance = np.exp(-(((SCAN_WAVELENGTHS - 760) / 230) ** 2))[:, None, None] * np.linspace(
        1, 0.7, reflectance.shape[2]
    )
    signal = 200 + np.arange(reflectance.shape[2]) % 7 + 330 * exposure * irradiance * reflectance
    return np.clip(signal + np.random.default_rng(seed).normal(0, 1.5, signal.shape), 0, 4095).round().astype("u2")


def write_specim(output_directory: Path, name: str, reflectance: np.ndarray, exposure: float = 16) -> Path:
    """Write a Specim capture directory, and return the scan's header. The white reference has an exposure of 10."""
    capture_directory = output_directory / "capture"
    reference_strip = np.ones((len(SCAN_WAVELENGTHS), 12, reflectance.shape[2]))
    write_envi(capture_directory / f"WHITEREF_{name}.raw", simulate_raw_counts(reference_strip, seed=1), tint=10)
    write_envi(
        capture_directory / f"DARKREF_{name}.raw",
        simulate_raw_counts(0 * reference_strip[:, :9], seed=2),
        tint=exposure,
    )
    return write_envi(capture_directory / f"{name}.raw", simulate_raw_counts(reflectance, exposure), tint=exposure)
