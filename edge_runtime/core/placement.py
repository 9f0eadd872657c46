"""The sentence that states how a map or a field map was georeferenced."""

from edge_runtime.core.position_accuracy import PositionAccuracy

_MIN_REPORTED_SHARED_ERROR_METRES = 0.2


def format_placement(
    accuracy: PositionAccuracy, sources: str, flight_height: float | None = None, *, depends_on_compass: bool = False
) -> str:
    """Return a summary's `placement`.

    Parameters
    ----------
    accuracy : PositionAccuracy
        With its distances rounded as they are to be shown. Those that are None are not stated.
    sources : str
        What gave the frames their initial poses, such as "GPS and attitude".
    flight_height : float, optional
        Above the ground, in metres.
    depends_on_compass : bool
        Whether the heading of an untied frame is from the light sensor's compass.
    """
    error_bound = f"90 % of the ground is within {accuracy.error:g} m"
    if not accuracy.tied_frame_count:
        condition = ", if the light sensor's compass is roughly right" if depends_on_compass else ""
        return f"by {sources}, with no overlap to check it: expect that {error_bound}{condition}"
    height = "" if flight_height is None else f"{flight_height:.1f} m above the ground, "
    parts = [
        f"{accuracy.tied_frame_count} of {accuracy.frame_count} frames were tied and adjusted, {height}"
        f"guided by {sources}: {error_bound}"
    ]
    if accuracy.tie_error is not None:
        cross_line = (
            "none across lines, so a slope across the track would shift the map"
            if accuracy.cross_line_error is None
            else f"{accuracy.cross_line_error:g} m across lines"
        )
        parts.append(f"held-out matches agree to {accuracy.tie_error:g} m ({cross_line})")
    if accuracy.gps_residual is not None:
        parts.append(f"the cameras lie {accuracy.gps_residual:g} m from their GPS fixes")
    if accuracy.shared_error >= _MIN_REPORTED_SHARED_ERROR_METRES:
        parts.append(f"a GPS bias may shift the whole map by a further {accuracy.shared_error:g} m")
    return "; ".join(parts)
