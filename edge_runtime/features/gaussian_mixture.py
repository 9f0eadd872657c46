"""A small deterministic Gaussian mixture, fitted by classification EM."""

from dataclasses import dataclass

import numpy as np

_COMPONENT_COUNT = 3
_ITERATION_COUNT = 3
_MAX_SAMPLE_COUNT = 2000
_MIN_COMPONENT_SIZE = 10


@dataclass(frozen=True)
class GaussianMixture:
    """A Gaussian mixture with full covariances.

    Attributes
    ----------
    means : list of ndarray
        Each component's (feature, 1) mean.
    whitenings : list of ndarray
        The inverse Cholesky factor of each component's covariance.
    log_scales : list of float
        The log of each component's weight times the determinant of its whitening matrix.
    """

    means: list[np.ndarray]
    whitenings: list[np.ndarray]
    log_scales: list[float]

    @classmethod
    def fit_samples(cls, samples: np.ndarray, min_sd: np.ndarray) -> GaussianMixture:
        """Fit a mixture, starting from equal-sized groups along the first principal axis.

        Parameters
        ----------
        samples : ndarray
            (feature, sample), with at least 30 samples. Larger inputs are subsampled to `_MAX_SAMPLE_COUNT`.
        min_sd : ndarray
            A standard deviation for each feature, which is added in quadrature to that of every component.

        Returns
        -------
        GaussianMixture
            Up to `_COMPONENT_COUNT` components. Those with under `_MIN_COMPONENT_SIZE` samples are dropped.
        """
        samples = samples[:, :: 1 + samples.shape[1] // _MAX_SAMPLE_COUNT]
        scaled = samples / min_sd[:, None]
        _, eigenvectors = np.linalg.eigh(np.cov(scaled))
        ranks = (eigenvectors[:, -1] @ scaled).argsort().argsort()
        labels = ranks * _COMPONENT_COUNT // samples.shape[1]
        for _ in range(_ITERATION_COUNT):
            labels = cls._fit_labels(samples, labels, min_sd)._score_components(samples).argmax(axis=0)
        return cls._fit_labels(samples, labels, min_sd)

    @classmethod
    def _fit_labels(cls, samples: np.ndarray, labels: np.ndarray, min_sd: np.ndarray) -> GaussianMixture:
        mixture = cls([], [], [])
        for label in np.flatnonzero(np.bincount(labels) >= _MIN_COMPONENT_SIZE):
            members = samples[:, labels == label]
            whitening = np.linalg.inv(np.linalg.cholesky(np.cov(members) + np.diag(min_sd**2)))
            mixture.means.append(members.mean(axis=1, keepdims=True))
            mixture.whitenings.append(whitening.astype(np.float32))
            mixture.log_scales.append(float(np.log(members.shape[1] / len(labels) * np.diag(whitening).prod())))
        return mixture

    def compute_log_density(self, samples: np.ndarray) -> np.ndarray:
        """Return the log density, up to a constant, of each (feature, sample) column under its best component."""
        return np.asarray(self._score_components(samples).max(axis=0))

    def _score_components(self, samples: np.ndarray) -> np.ndarray:
        components = zip(self.means, self.whitenings, self.log_scales, strict=True)
        return np.array(
            [scale - np.square(matrix @ (samples - mean)).sum(axis=0) / 2 for mean, matrix, scale in components]
        )
