"""Spectrometer files of simulated leaves."""

import struct

import numpy as np

from trainer.simulation.spectra import compute_leaf_reflectance

UNIFORM_WAVELENGTHS = np.arange(350.0, 1101)
# A second detector starts below the first one's end, and disagrees with it.
OVERLAPPING_WAVELENGTHS = np.r_[np.linspace(338, 1012, 512), np.linspace(972, 1100, 40)]


def encode_sig(spad, decimal=".", matching="None"):
    """Return a Spectra Vista .sig file of a leaf, or of a white reference if `spad` is 0 or None."""
    if spad:
        detector_gains = np.where(np.arange(len(OVERLAPPING_WAVELENGTHS)) < 512, 1, 0.9)
        percentages = 100 * compute_leaf_reflectance(OVERLAPPING_WAVELENGTHS, spad) * detector_gains
    else:
        percentages = np.full(len(OVERLAPPING_WAVELENGTHS), 100.0)
    rows = "\r\n".join(
        f"{wavelength:.3f}  500.0  {5 * percentage:.2f}  {percentage:.3f}"
        for wavelength, percentage in zip(OVERLAPPING_WAVELENGTHS, percentages, strict=True)
    )
    text = f"/*** Spectra Vista SIG Data ***/\r\nfactors= [Matching Type: {matching}]\r\ndata= \r\n{rows}"
    return text.replace(".", decimal).encode()


def encode_sed(spad, column_name="Reflect. %", full_scale=100):
    """Return a Spectral Evolution .sed file of a leaf, with reflectance from 0 to `full_scale`."""
    reflectance = compute_leaf_reflectance(UNIFORM_WAVELENGTHS, spad)
    rows = "\n".join(
        f"{wavelength}\t2.0E+000\t{2.1 * value:.6E}\t{full_scale * value:.5f}"
        for wavelength, value in zip(UNIFORM_WAVELENGTHS, reflectance, strict=True)
    )
    header = f"Comment: a: b\nChannels: {len(UNIFORM_WAVELENGTHS)}\nData:\n"
    return f"{header}Wvl\tRad. (Ref.)\tRad. (Target)\t{column_name}\n{rows}\n".encode()


def encode_asd(spad, version=b"as7"):
    """Return an ASD file of a leaf, with a step at the 1000 nm splice. Version b"ASD" has no reference spectrum."""
    header = bytearray(484)
    reference = 9000 + 5 * UNIFORM_WAVELENGTHS
    reflectance = compute_leaf_reflectance(UNIFORM_WAVELENGTHS, spad)
    header[:3] = version
    header[186] = 1
    header[199] = 0 if version == b"ASD" else 2
    struct.pack_into("<ff", header, 191, 350, 1)
    struct.pack_into("<H", header, 204, len(UNIFORM_WAVELENGTHS))
    struct.pack_into("<ff", header, 444, 1000, 1800)
    reflectance[UNIFORM_WAVELENGTHS > 1000] *= 1.05
    if version == b"ASD":
        return bytes(header) + reflectance.astype("<f4").tobytes()
    return (
        bytes(header)
        + (reference * reflectance).tobytes()
        + struct.pack("<hddH", -1, 0, 0, 5)
        + b"notes"
        + reference.tobytes()
    )


SPECTRUM_FILES = {
    "a.sig": encode_sig(20),
    "b.SIG": encode_sig(25, ",", "Radiance @ 976 - 1010"),
    "c.sed": encode_sed(30),
    "d.sed": encode_sed(35, "Reflect. [1.0]", 1),
    "e.asd": encode_asd(40),
    "f.000": encode_asd(45, b"ASD"),
}
