"""The measured accuracy of a scene's georeference."""

from dataclasses import dataclass
from typing import Literal

RegionType = Literal["untied", "separate block", "weakly tied"]


@dataclass(frozen=True)
class UncertainRegion:
    """Ground whose position is less accurate than that of the main block.

    Attributes
    ----------
    kind : RegionType
        "untied" for frames that match no other, "separate block" for frames that match each other but not the main
        block, and "weakly tied" for frames of the main block whose ties constrain them poorly.
    captures : tuple of str
        The names of the captures that show the region.
    error : float
        The 90th percentile of the position error inside the region, in metres.
    outline : str
        A polygon or multipolygon as WKT, in longitude and latitude.
    """

    kind: RegionType
    captures: tuple[str, ...]
    error: float
    outline: str


@dataclass(frozen=True)
class PositionAccuracy:
    """Distances are in metres. The field names are stored in maps and reflectance files.

    Attributes
    ----------
    error : float
        The 90th percentile of the position error over the whole scene, `regions` included and `shared_error` excluded.
    shared_error : float
        The 90th percentile of a GPS bias that shifts the whole scene, and that no overlap can reveal.
    tie_error, cross_line_error : float or None
        The 90th percentile of the distance between two frames' ground positions of a match that the fit did not use:
        over all pairs of frames, and over pairs from different flight lines. None if there is no such pair.
    gps_residual : float or None
        The horizontal RMS distance between the adjusted cameras and their GPS fixes. None if no frame is tied.
    frame_count, tied_frame_count : int
        The number of frames, and of those that match another frame.
    regions : tuple of UncertainRegion
        The ground outside the accurate part of the main block. Empty if no frame is tied, as `error` then covers all.
    main_block_error : float or None
        As `error`, without `regions`. None if there are no regions.
    """

    error: float
    shared_error: float
    tie_error: float | None = None
    cross_line_error: float | None = None
    gps_residual: float | None = None
    frame_count: int = 1
    tied_frame_count: int = 0
    regions: tuple[UncertainRegion, ...] = ()
    main_block_error: float | None = None
