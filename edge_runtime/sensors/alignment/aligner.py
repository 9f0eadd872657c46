"""Aligns a capture's bands: by the factory geometry, then by a homography fitted to measured patch offsets."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.windows import Shape
from edge_runtime.sensors.alignment.phase_correlation import compute_edge_spectra, measure_offsets
from edge_runtime.sensors.alignment.warp import read_downsampled_signal, warp_patches
from edge_runtime.sensors.cameras.frame import Frame
from edge_runtime.sensors.capture import Capture


class _PatchGrid(NamedTuple):
    """Square patches of `patch_size` pixels, and the offset in pixels within which they must fit a transform."""

    row_count: int
    column_count: int
    patch_size: int
    tolerance: float

    def compute_centres(self, shape: Shape) -> np.ndarray:
        """Return the (x, y) of each patch in a frame of `shape`."""
        xs = np.linspace(*_PATCH_SPAN, self.column_count) * shape[1]
        ys = np.linspace(*_PATCH_SPAN, self.row_count) * shape[0]
        return np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2).astype(int)


MAX_ALIGNMENT_ERROR = 1  # pixels; a larger median residual gives a caution
_COARSE_SHAPE = (120, 160)  # of the overview on which the initial translation is measured
_PATCH_SPAN = (0.08, 0.92)  # the first and last patch centre, as fractions of the frame
_FINE_GRID = _PatchGrid(7, 9, 64, 1.0)
# A first pass brings the frames close enough for _FINE_GRID. The wide one is for frames on which the sparse one fails.
_SPARSE_GRID = _PatchGrid(4, 5, 64, 1.5)
_WIDE_GRID = _PatchGrid(7, 9, 96, 1.5)
_VERIFICATION_GRID = _PatchGrid(3, 4, 64, 1.0)
_MIN_PEAK_SCORE = 5.5  # in standard deviations of the correlation; unrelated patches reach about 4.5
_MIN_PATCH_COUNT = 10
_MIN_INLIER_FRACTION = 0.4  # of the patches with a clear peak
_MIN_HULL_FRACTION = 0.3  # of the frame's area, that the inliers must span for a full homography
_MIN_INFRARED_WAVELENGTH = 700  # nm
_MAX_REFINEMENT_PIXELS = 2.0  # if _FINE_GRID moves the frame's centre further, its start is not trusted
_MAX_PLANAR_ERROR = 0.4  # pixels; a larger residual means parallax, where a few patches may miss the dominant plane
# A warm start is only shifted within these limits. On real flights, that adds up to 0.05 pixels to the residual.
_MIN_VERIFIED_PATCH_COUNT = 9
_MAX_VERIFIED_ERROR_INCREASE = 0.02  # pixels, over the warm start's own residual
_MAX_SHIFT_PIXELS = 6.0  # a tenth of a patch; a larger shift is measured again from the factory geometry

ALIGNMENT_REUSED = DiagnosticType(
    "alignment-reused", Severity.CAUTION, "nothing to align {bands} on, so the last good alignment was used"
)
ALIGNMENT_UNMEASURED = DiagnosticType(
    "alignment-unmeasured",
    Severity.CAUTION,
    "nothing to align {bands} on, so only the factory geometry was used; values along edges may be wrong",
)
BANDS_MISALIGNED = DiagnosticType(
    "bands-misaligned",
    Severity.CAUTION,
    "the bands are still {pixels:.1f} px apart; values along edges may be wrong, so fly higher",
)


@dataclass(frozen=True)
class Alignment:
    """The alignment of a capture's frames.

    `to_rays` has, for each frame, the homography from the reference frame's undistorted pixels to that lens's rays.
    """

    to_rays: tuple[np.ndarray, ...]
    error: float | None  # the worst band's median remaining offset in pixels
    cautions: tuple[Diagnostic, ...] = ()


class BandFit(NamedTuple):
    """One frame's measured homography, as in `Alignment.to_rays`, and its median residual in pixels.

    If `is_shifted`, the homography is a warm start's, and only a translation was measured.
    """

    to_rays: np.ndarray
    error: float
    is_shifted: bool = False


type _LensKey = tuple[str, str, float, Shape]


def _get_lens_key(frame: Frame) -> _LensKey:
    return frame.camera, frame.serial, frame.band.centre, frame.shape


class Aligner:
    """Aligns captures, and caches each lens's last measured homography for frames without usable texture."""

    def __init__(self) -> None:
        self._last_good: dict[_LensKey, np.ndarray] = {}
        self._warm_starts: dict[_LensKey, BandFit] = {}

    def set_warm_start(self, fits: dict[Frame, BandFit]) -> None:
        """Start later measurements from `fits`. Lenses barely move in flight, so a few patches then suffice."""
        self._warm_starts |= {_get_lens_key(frame): fit for frame, fit in fits.items() if not fit.is_shifted}

    def measure_band_fits(self, capture: Capture) -> dict[Frame, BandFit]:
        """Return the fit of each frame that phase correlation can align to the reference frame. Thread-safe."""
        reference = capture.reference
        views = [_View(reference, np.linalg.inv(reference.lens.matrix))]
        fits = {}
        for frame in sorted(capture.frames, key=lambda frame: abs(frame.band.centre - reference.band.centre))[1:]:
            # NIR correlates poorly with green, so it is aligned to the preceding infrared band, the red edge.
            are_both_infrared = min(views[-1].frame.band.centre, frame.band.centre) > _MIN_INFRARED_WAVELENGTH
            target_view = views[-1] if are_both_infrared else views[0]
            warm_start = self._warm_starts.get(_get_lens_key(frame))
            fit = _refine_warm_start(frame, warm_start, target_view) if warm_start else None
            fit = fit or _refine_alignment(_View(frame, frame.from_rig @ capture.pixels_to_rays), target_view)
            if fit:
                views.append(_View(frame, fit.to_rays))
                fits[frame] = fit
        return fits

    def resolve_alignment(self, capture: Capture, fits: dict[Frame, BandFit]) -> Alignment:
        """Return the alignment from `fits`. Call it for captures in chronological order.

        A frame without a fit uses its lens's last measured homography, or else the factory geometry, with a caution.
        """
        to_rays = []
        reused: list[str] = []
        unmeasured: list[str] = []
        for frame in capture.frames:
            key = _get_lens_key(frame)
            if frame in fits:
                self._last_good[key] = fits[frame].to_rays
            elif frame is not capture.reference:
                (reused if key in self._last_good else unmeasured).append(frame.band.symbol)
            to_rays.append(self._last_good.get(key, frame.from_rig @ capture.pixels_to_rays))
        errors = [fit.error for fit in fits.values()]
        cautions = []
        if reused:
            cautions.append(ALIGNMENT_REUSED(bands=", ".join(reused)))
        if unmeasured:
            cautions.append(ALIGNMENT_UNMEASURED(bands=", ".join(unmeasured)))
        if errors and max(errors) > MAX_ALIGNMENT_ERROR:
            cautions.append(BANDS_MISALIGNED(pixels=max(errors)))
        return Alignment(tuple(to_rays), max(errors, default=None), tuple(cautions))


class _View:
    """A frame warped to the reference frame's grid, with a cache of its edge spectra."""

    def __init__(self, frame: Frame, to_rays: np.ndarray) -> None:
        self.frame = frame
        self.to_rays = to_rays
        self._overview_spectra: np.ndarray | None = None
        self._patch_spectra: dict[_PatchGrid, np.ndarray] = {}

    def apply_homography(self, homography: np.ndarray) -> _View:
        """Return a view whose grid is first transformed by `homography`."""
        return _View(self.frame, self.to_rays @ homography)

    def get_overview_spectra(self, step: float) -> np.ndarray:
        """Return the edge spectrum of the frame, downsampled by `step`, as a stack of one."""
        if self._overview_spectra is None:
            overview = read_downsampled_signal(self.frame, self.to_rays, step, _COARSE_SHAPE)
            self._overview_spectra = compute_edge_spectra(overview[None])
        return self._overview_spectra

    def get_patch_spectra(self, grid: _PatchGrid, centres: np.ndarray) -> np.ndarray:
        """Return the edge spectrum of each patch of `grid`, whose `centres` are (x, y)."""
        if grid not in self._patch_spectra:
            patches = warp_patches(self.frame, self.to_rays, centres - grid.patch_size // 2, grid.patch_size)
            self._patch_spectra[grid] = compute_edge_spectra(patches)
        return self._patch_spectra[grid]


def _refine_alignment(view: _View, target_view: _View) -> BandFit | None:
    """Align `view`, which may be far off, to `target_view`. Return None if too few patches match."""
    step = float(max(np.divide(target_view.frame.shape, _COARSE_SHAPE)))
    ((dx, dy, peak),) = measure_offsets(target_view.get_overview_spectra(step), view.get_overview_spectra(step))
    fit = None
    if peak >= _MIN_PEAK_SCORE:
        shifted_view = view.apply_homography(_make_translation(dx * step, dy * step))
        if sparse_fit := _match_patches(shifted_view, target_view, _SPARSE_GRID):
            fit = _refine_close_view(_View(view.frame, sparse_fit.to_rays), target_view)
        if not fit or fit.error > _MAX_PLANAR_ERROR:
            fit = _refine_distant_view(shifted_view, target_view) or fit
    # Periodic crop rows can give a false overview peak, so the unshifted factory geometry is the fallback.
    return fit or _refine_distant_view(view, target_view)


def _refine_warm_start(frame: Frame, warm_start: BandFit, target_view: _View) -> BandFit | None:
    """Shift `warm_start` by the offset of a few patches, and fit it again if that leaves them misaligned.

    A change of height shifts a band by parallax, and so does motion between the bands' exposures.
    """
    view = _View(frame, warm_start.to_rays)
    starts, ends = _measure_patches(view, target_view, _VERIFICATION_GRID)
    if len(starts) >= _MIN_VERIFIED_PATCH_COUNT:
        shift = np.median(ends - starts, axis=0)
        if np.hypot(*shift) > _MAX_SHIFT_PIXELS:
            return None
        view = view.apply_homography(_make_translation(*shift))
        error = float(np.median(np.hypot(*(ends - starts - shift).T)))
        if error <= min(warm_start.error + _MAX_VERIFIED_ERROR_INCREASE, _MAX_PLANAR_ERROR):
            return BandFit(view.to_rays, error, is_shifted=True)
    return _refine_close_view(view, target_view)


def _refine_close_view(view: _View, target_view: _View) -> BandFit | None:
    """Align `view` by the fine pass alone. Return None if that fails or moves the frame's centre too far."""
    fit = _match_patches(view, target_view, _FINE_GRID)
    if not fit:
        return None
    centre = np.array([[target_view.frame.shape[::-1]]]) / 2
    moved = cv2.perspectiveTransform(centre, np.linalg.solve(view.to_rays, fit.to_rays))
    return fit if np.linalg.norm(moved - centre) <= _MAX_REFINEMENT_PIXELS else None


def _refine_distant_view(view: _View, target_view: _View) -> BandFit | None:
    """Align `view` by the wide pass and then the fine one. Return None if either fails."""
    fit = _match_patches(view, target_view, _WIDE_GRID)
    return _match_patches(_View(view.frame, fit.to_rays), target_view, _FINE_GRID) if fit else None


def _make_translation(dx: float, dy: float) -> np.ndarray:
    return np.array([[1, 0, dx], [0, 1, dy], [0, 0, 1]])


def _measure_patches(view: _View, target_view: _View, grid: _PatchGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return the (x, y) in `target_view` and in `view` of each patch of `grid` that has a clear correlation peak."""
    centres = grid.compute_centres(target_view.frame.shape)
    offsets = measure_offsets(target_view.get_patch_spectra(grid, centres), view.get_patch_spectra(grid, centres))
    has_peak = offsets[:, 2] >= _MIN_PEAK_SCORE
    return centres[has_peak].astype(float), centres[has_peak] + offsets[has_peak, :2]


def _match_patches(view: _View, target_view: _View, grid: _PatchGrid) -> BandFit | None:
    """Correct `view` by a homography that is fitted to the offsets of the patches of `grid`, or return None."""
    starts, ends = _measure_patches(view, target_view, grid)
    homography = _fit_homography(starts, ends, grid.tolerance, target_view.frame.shape)
    if homography is None:
        return None
    residuals = np.hypot(*(cv2.perspectiveTransform(starts[None], homography)[0] - ends).T)
    return BandFit(view.to_rays @ homography, float(np.median(residuals)))


def _fit_homography(starts: np.ndarray, ends: np.ndarray, tolerance: float, shape: Shape) -> np.ndarray | None:
    """Return the RANSAC homography from the points `starts` to `ends`, or None if it has too few inliers."""
    if len(starts) < _MIN_PATCH_COUNT:
        return None
    homography, inliers = cv2.findHomography(starts, ends, cv2.RANSAC, tolerance)
    if homography is None or inliers.sum() < max(_MIN_PATCH_COUNT, _MIN_INLIER_FRACTION * len(starts)):
        return None
    is_inlier = inliers.ravel() > 0
    # Inliers in one corner or along one line do not constrain a perspective for the whole frame.
    hull_area = cv2.contourArea(cv2.convexHull(starts[is_inlier].astype(np.float32)))
    if hull_area < _MIN_HULL_FRACTION * shape[0] * shape[1]:
        return _make_translation(*np.median((ends - starts)[is_inlier], axis=0))
    return homography
