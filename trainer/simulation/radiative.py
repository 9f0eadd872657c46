"""Leaves by PROSPECT-D and canopies by PROSAIL, from the optional `prosail` library."""

import numpy as np
import prosail
from numpy.random import Generator

PROSAIL_WAVELENGTHS = np.arange(400, 1001)
# Indices into the result of `prosail.run_prosail` with factor="ALLALL", by SAIL's names.
_RSOD_INDEX = 11  # sunlight scattered several times among the leaves
_RDOT_INDEX = 14  # skylight
_RSODT_INDEX = 15  # sunlight scattered several times by way of the soil
_RSOT_INDEX = 17  # all sunlight


def _draw_leaf_parameters(
    rng: Generator, chlorophyll: float, anthocyanin: float, max_structure: float
) -> dict[str, float]:
    """Draw leaf parameters. Pigments are in µg/cm²; carotenoids follow chlorophyll; one leaf in five is browning."""
    return {
        "n": rng.uniform(1.1, max_structure),
        "cab": chlorophyll,
        "car": 1.5 + chlorophyll * rng.uniform(0.12, 0.28),
        "ant": anthocyanin,
        "cbrown": rng.exponential(0.1) * (rng.random() < 0.2),
        "cw": rng.uniform(0.004, 0.03),
        "cm": rng.uniform(0.002, 0.012),
    }


def simulate_leaf_spectra(rng: Generator, chlorophyll: np.ndarray, anthocyanin: np.ndarray) -> np.ndarray:
    """Simulate leaf spectra as a scanner measures them, with errors of wavelength, gain and offset.

    Parameters
    ----------
    rng : Generator
        Draws the other leaf parameters and the errors.
    chlorophyll, anthocyanin : ndarray of shape (leaf,)
        In µg/cm².

    Returns
    -------
    ndarray of shape (wavelength, leaf)
        Reflectance at `PROSAIL_WAVELENGTHS`.
    """
    spectra = []
    for pigments in zip(chlorophyll.tolist(), anthocyanin.tolist(), strict=True):
        wavelengths, reflectance, _ = prosail.run_prospect(
            **_draw_leaf_parameters(rng, *pigments, 2.2), prospect_version="D"
        )
        shifted = np.interp(PROSAIL_WAVELENGTHS + rng.normal(0, 1), wavelengths, reflectance)
        spectra.append(shifted * rng.lognormal(0, 0.15) + rng.normal(0, 0.01))
    return np.transpose(spectra).clip(0.003)


def compute_typical_leaf_spectra(chlorophyll: np.ndarray) -> np.ndarray:
    """Return the (wavelength, leaf) reflectance of leaves that differ only in `chlorophyll` and carotenoids."""
    leaves = (
        prosail.run_prospect(n=1.5, cab=content, car=1.5 + content / 5, cbrown=0, cw=0.012, cm=0.006, ant=1)
        for content in chlorophyll
    )
    return np.transpose([reflectance[: len(PROSAIL_WAVELENGTHS)] for _, reflectance, _ in leaves])


def compute_canopy_components(**canopy: float) -> np.ndarray:
    """Run PROSAIL, and split a canopy's reflectance by the source of the light.

    Parameters
    ----------
    **canopy : float
        The leaf, canopy, soil and angle parameters of `prosail.run_prosail`.

    Returns
    -------
    ndarray of shape (3, wavelength)
        The reflectance of singly scattered sunlight, of multiply scattered sunlight, and of skylight.
    """
    results = prosail.run_prosail(**canopy, prospect_version="D", factor="ALLALL")
    multiple_scattering = results[_RSOD_INDEX] + results[_RSODT_INDEX]
    single_scattering = results[_RSOT_INDEX] - multiple_scattering
    return np.array([single_scattering, multiple_scattering, results[_RDOT_INDEX]])[:, : len(PROSAIL_WAVELENGTHS)]


def compute_diffuse_fraction(wavelengths: np.ndarray | float, fraction_at_550_nm: float) -> np.ndarray:
    """Return the diffuse fraction of the irradiance at `wavelengths` in nm.

    It falls with wavelength under a clear sky, and is 1 everywhere if `fraction_at_550_nm` is 1, as under overcast.
    """
    sky = fraction_at_550_nm * np.divide(wavelengths, 550) ** -2.5
    return np.asarray(sky / (sky + 1 - fraction_at_550_nm))


def mix_canopy_components(
    components: np.ndarray, direct_light_factor: np.ndarray | float, diffuse_fraction: np.ndarray
) -> np.ndarray:
    """Return the apparent reflectance of one spot in a canopy.

    Most multiply scattered light comes from other leaves, so it reaches shaded spots too.

    Parameters
    ----------
    components : ndarray of shape (3, ...)
        As from `compute_canopy_components`.
    direct_light_factor : ndarray or float
        The spot's direct irradiance over the canopy's mean.
    diffuse_fraction : ndarray
        The diffuse fraction of the irradiance.

    Returns
    -------
    ndarray
    """
    single_scattering, multiple_scattering, sky = components
    direct = direct_light_factor * single_scattering + (0.6 + 0.4 * direct_light_factor) * multiple_scattering
    return (1 - diffuse_fraction) * direct + diffuse_fraction * sky


def simulate_canopy_spectra(rng: Generator, chlorophyll: np.ndarray) -> np.ndarray:
    """Simulate canopy spectra with random leaves, structure, soil, sky, shading, and sun and view angles.

    Parameters
    ----------
    rng : Generator
        Draws the other parameters.
    chlorophyll : ndarray of shape (canopy,)
        Of the leaves, in µg/cm².

    Returns
    -------
    ndarray of shape (wavelength, canopy)
        Reflectance at `PROSAIL_WAVELENGTHS`.
    """
    spectra = []
    for content in chlorophyll.tolist():
        components = compute_canopy_components(
            **_draw_leaf_parameters(rng, content, rng.exponential(1.5), 2.0),
            lai=rng.uniform(1, 7),
            lidfa=rng.uniform(35, 70),
            hspot=rng.uniform(0.02, 0.3),
            tts=rng.uniform(10, 65),
            tto=rng.uniform(0, 35),
            psi=rng.uniform(0, 180),
            rsoil=rng.uniform(0.4, 1.3),
            psoil=rng.random(),
        )
        diffuse_fraction = compute_diffuse_fraction(
            PROSAIL_WAVELENGTHS, 1.0 if rng.random() < 0.2 else rng.uniform(0.1, 0.3)
        )
        spectra.append(mix_canopy_components(components, rng.uniform(0.4, 1.5), diffuse_fraction))
    return np.transpose(spectra)
