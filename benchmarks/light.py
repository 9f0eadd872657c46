"""Effects of view angle and shade on a map, before and after their correction. See docs/accuracy.md."""

import tempfile
from itertools import product
from pathlib import Path

from benchmarks.inputs import require_real_data
from benchmarks.size import select_size
from tests.support import light
from tests.support.cameras import write_dji_capture, write_micasense_capture

CAMERAS = {"rededge": write_micasense_capture, "mavic3m": write_dji_capture}
# Hours after about noon, and the diffuse fraction of the light.
SKY_CONDITIONS = {"high sun": (0.5, 0.12), "middle sun": (3, 0.15), "low sun": (4.7, 0.2), "overcast": (3, 1)}


@require_real_data
def benchmark_view_angle() -> bool:
    """Check that the view angle correction reduces the trends and the repeat SD of real flights."""
    print("\nThe real vineyard flight, uncorrected and corrected")
    with tempfile.TemporaryDirectory() as name:
        trends = []
        for corrected in (False, True):
            map_file = light.write_vineyard_map(Path(name, f"{corrected}.tif"), corrected=corrected)
            trends.append(light.measure_eastward_trend(map_file))
            print(f"  SD {light.RANKING_SCALE * map_file.summary.sd:.2f}, trend per 50 m {trends[-1]:.2f}")
    summary = map_file.summary
    sds = (light.RANKING_SCALE * sd for sd in (summary.repeat_sd_uncorrected, summary.repeat_sd, summary.cell_sd))
    print("  repeat SD {:.2f} and {:.2f}; cells differ by {:.2f}".format(*sds))
    targets_met = [summary.repeat_sd <= 0.45 * summary.repeat_sd_uncorrected, abs(trends[1]) <= abs(trends[0]) / 4]
    print("Single real frames: the estimate's slope per radian of phase angle, overall and within crops")
    for name in select_size(list(light.REAL_FRAMES)[:-1], tiny=["orchard"]):
        before = light.measure_phase_trend(name, view_angle="none")
        after = light.measure_phase_trend(name)
        print(f"  {name:12} {before.round(1)} {after.round(1)}", flush=True)
        targets_met.extend(abs(after) <= abs(before) / 2)
    return all(targets_met)


@require_real_data
def benchmark_shade() -> bool:
    """Check that the shade correction removes the bias of shade, and preserves the contrast of pale plants."""
    print("\nReal frames: gaps by NIR and green, uncorrected and corrected; the pale patch; contrast kept")
    targets_met = []
    for name in select_size(("vineyard 9", "orchard", "maize"), tiny=("orchard",)):
        scene = light.open_real_frame(name)
        patch_mask = light.make_patch_mask(scene)
        patches = {"pale": (patch_mask, light.PALE_BAND_GAINS), "yellow": (patch_mask, light.YELLOW_BAND_GAINS)}
        if name == "orchard":
            patches["tree"] = (light.make_isolated_crown_mask(scene), light.PALE_BAND_GAINS)
        uncorrected = {}
        retention = {}
        for label, (mask, gains) in patches.items():
            uncorrected[label] = light.measure_patch_response(scene, mask, gains, shade="none")
            retention[label] = light.measure_patch_response(scene, mask, gains) / uncorrected[label]
        before = light.measure_shade_bias(scene, shade="none")
        after = light.measure_shade_bias(scene)
        retention_text = ", ".join(f"{label} {fraction:.0%}" for label, fraction in retention.items())
        print(f"  {name:12} {before.round(1)} {after.round(1)} {uncorrected['pale']:.1f}; {retention_text}", flush=True)
        targets_met.append(abs(after).max() < 0.15 * uncorrected["pale"] * retention["pale"])
        targets_met.append(min(retention["pale"], retention.get("tree", 1)) >= 0.9)
    return all(targets_met)


def benchmark_simulated_flights() -> bool:
    """Check that the corrections halve the RMSE of plot means in sun, and do not raise it under overcast."""
    print("\nSimulated flights: RMSE of plot means in SPAD by a line through 15 readings, uncorrected and corrected")
    targets_met = []
    cases = list(product(CAMERAS.items(), SKY_CONDITIONS.items()))
    waypoints = select_size({}, tiny={"lines": (0,), "norths": (-5, 5)})
    for (camera, write_capture), (sky, (hours, diffuse)) in select_size(cases, tiny=cases[-1:]):
        with tempfile.TemporaryDirectory() as directory:
            flight = Path(directory, "flight")
            sun_elevation = light.write_simulated_flight(
                flight, hours, diffuse, write_capture=write_capture, **waypoints
            )
            before, _ = light.measure_plot_rmse(flight, Path(directory, "before"), camera, corrected=False)
            after, _ = light.measure_plot_rmse(flight, Path(directory, "after"), camera)
        print(f"  {camera:8} {sky:11} at {sun_elevation:2.0f} degrees: {before:.2f} {after:.2f}", flush=True)
        targets_met.append(after <= (before if diffuse == 1 else before / 2))
    return all(targets_met)
