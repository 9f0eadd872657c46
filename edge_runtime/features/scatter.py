"""Scatter corrections, which remove each spectrum's offset and gain."""

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.formula import Channel, ChannelValues

SCATTER_METHODS = ("SNV", "MSC")


class Scatter(StrictModel):
    """The settings of the standard normal variate (SNV) and the multiplicative scatter correction (MSC).

    Attributes
    ----------
    wavelengths : tuple of float
        The wavelengths in nm of the smoothed spectrum from which the offset and gain are computed.
    reference : tuple of float
        The mean spectrum of the training rows, on which MSC regresses each spectrum.
    """

    wavelengths: tuple[PositiveFloat, ...] = Field(min_length=3, max_length=5000)
    reference: tuple[float, ...]

    @model_validator(mode="after")
    def _validate_reference(self) -> Scatter:
        if len(self.reference) != len(self.wavelengths):
            raise ValueError(
                f"the reference needs a value at each wavelength: expected {len(self.wavelengths)} values, "
                f"got {len(self.reference)}"
            )
        return self

    @property
    def channels(self) -> list[Channel]:
        """The smoothed channel at each of `wavelengths`."""
        return [Channel("S", wavelength) for wavelength in self.wavelengths]

    @property
    def gain_weights(self) -> np.ndarray:
        """The weights of `channels` that give the slope of a spectrum's regression on `reference`."""
        centred_reference = np.subtract(self.reference, np.mean(self.reference))
        with np.errstate(all="ignore"):
            return np.asarray(centred_reference / (centred_reference @ centred_reference))

    def correct_channels(self, requested_channels: list[Channel], values: ChannelValues) -> dict[Channel, np.ndarray]:
        """Compute scatter-corrected channels.

        SNV is ``(value - mean) / sd``. MSC is ``(value - mean) / gain + mean(reference)``, where ``gain`` is the
        slope of the spectrum's regression on `reference`. MSC is NaN where that slope is not positive.

        Parameters
        ----------
        requested_channels : list of Channel
            Channels whose source is ``SNV`` or ``MSC``.
        values : mapping of Channel to ndarray
            The smoothed reflectance by sample, at `wavelengths` and at each requested wavelength.

        Returns
        -------
        dict of Channel to ndarray
            The float32 values of each requested channel.
        """
        spectrum = [values[channel] for channel in self.channels]
        reference_mean = np.mean(self.reference)
        # Sum band by band, so that a pixel's rounding does not depend on how many pixels are computed with it.
        mean = sum(band.astype(float) for band in spectrum) / len(spectrum)
        corrected = {}
        with np.errstate(all="ignore"):
            sd = np.sqrt(sum((band - mean) ** 2 for band in spectrum) / (len(spectrum) - 1))
            gain = sum(weight * band for weight, band in zip(self.gain_weights, spectrum, strict=True))
            terms = {"SNV": (sd, 0.0), "MSC": (np.where(np.greater(gain, 0), gain, np.nan), reference_mean)}
            for channel in requested_channels:
                divisor, offset = terms[channel.source]
                smoothed = values[channel._replace(source="S")]
                corrected[channel] = ((smoothed - mean) / divisor + offset).astype(np.float32)
        return corrected
