"""A flight's camera poses against COLMAP's: their time on one thread, and their accuracy."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import combinations
from typing import NamedTuple

import cv2
import numpy as np
import tifffile
from rasterio.warp import transform

from benchmarks.inputs import (
    HAS_REAL_DATA,
    check_speedup,
    make_temp_directory,
    measure_min_seconds,
    report_missing_dependency,
)
from benchmarks.size import IS_TINY, select_size
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.commands import SHARED_DATA_DIRECTORY
from tests.support.flight_checks import HILLY_CROP
from trainer.simulation.landscape import LOCAL_CRS
from trainer.simulation.rendering import write_survey
from trainer.simulation.survey import DATUM_ALTITUDE, SurveyPlan, simulate_survey

_IMAGE_WIDTH = 640  # as in edge_runtime/flight/keypoints.py
_NEIGHBOUR_COUNT = 12  # as in edge_runtime/flight/matching.py; COLMAP's default is 50
_SIFT_FEATURE_COUNT = 1500
_MIN_MATCH_COUNT = 30
_MAX_ERROR_RATIO = 1.25  # to COLMAP's, which the real flight's measure favours, as both use SIFT


class Pose(NamedTuple):
    """A camera's position, and a function from undistorted pixels (point, 2) to directions (point, 3)."""

    position: np.ndarray
    compute_directions: Callable[[np.ndarray], np.ndarray]


def _read_image(frame):
    """Return a frame undistorted, in 8 bits and at most `_IMAGE_WIDTH` wide, and its scale."""
    counts = np.sqrt(np.maximum(tifffile.imread(frame.path) - np.float32(frame.response.black_level), 0))
    undistorted = cv2.undistort(counts, frame.lens.matrix, np.array(frame.lens[4:]))
    scale = min(1, _IMAGE_WIDTH / frame.shape[1])
    image = cv2.resize(undistorted, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return np.interp(image, np.percentile(image, [0.5, 99.5]), [0, 255]).astype(np.uint8), scale


def _run_colmap(directory, lens, scale, fixes, fix_error):
    """Return the largest reconstruction of the images in `directory`/images, whose GPS `fixes` are (image, 3)."""
    import pycolmap

    pycolmap.logging.minloglevel = pycolmap.logging.ERROR
    database_path = directory / "database.db"
    parameters = f"{lens.fx * scale},{(lens.cx + 0.5) * scale},{(lens.cy + 0.5) * scale},0"
    pycolmap.extract_features(
        database_path,
        directory / "images",
        camera_mode=pycolmap.CameraMode.SINGLE,
        reader_options={"camera_model": "SIMPLE_RADIAL", "camera_params": parameters},
        extraction_options={"num_threads": 1, "sift": {"max_num_features": _SIFT_FEATURE_COUNT}},
    )
    with pycolmap.Database.open(database_path) as database:
        for image in database.read_all_images():
            prior = pycolmap.PosePrior(
                corr_data_id=image.data_id,
                position=fixes[int(image.name.removesuffix(".png"))],
                position_covariance=fix_error**2 * np.eye(3),
                coordinate_system=pycolmap.PosePriorCoordinateSystem.CARTESIAN,
            )
            database.write_pose_prior(prior)
    pycolmap.match_spatial(database_path, {"num_threads": 1}, {"max_num_neighbors": _NEIGHBOUR_COUNT, "num_threads": 1})
    options = {"num_threads": 1, "random_seed": 0, "extract_colors": False, "min_model_size": 3}
    options |= {"use_prior_position": True, "ba_refine_focal_length": False}
    reconstructions = pycolmap.incremental_mapping(database_path, directory / "images", directory, options)
    return max(reconstructions.values(), key=lambda reconstruction: reconstruction.num_reg_images())


def _solve_with_colmap(captures, crs):
    """Return COLMAP's seconds, without the conversion of the frames, and the pose of each frame that it registers."""
    longitudes, latitudes, altitudes = zip(
        *((capture.pose.longitude, capture.pose.latitude, capture.pose.altitude) for capture in captures), strict=True
    )
    fixes = np.column_stack([*transform("EPSG:4326", crs, longitudes, latitudes), altitudes])
    origin = fixes.mean(axis=0)
    with make_temp_directory() as directory:
        (directory / "images").mkdir()
        for index, capture in enumerate(captures):
            image, scale = _read_image(capture.reference)
            cv2.imwrite(directory / "images" / f"{index:04}.png", image)
        arguments = (directory, captures[0].reference.lens, scale, fixes - origin, captures[0].pose.position_error)
        seconds, reconstruction = measure_min_seconds(partial(_run_colmap, *arguments), 1)

    def compute_directions(image_id, pixels):
        image = reconstruction.image(image_id)
        rays = image.camera.cam_from_img((pixels + 0.5) * scale)
        return np.column_stack([rays, np.ones(len(rays))]) @ image.cam_from_world().rotation.matrix()

    return seconds, {
        int(image.name.removesuffix(".png")): Pose(
            origin + image.projection_center(), partial(compute_directions, image_id)
        )
        for image_id, image in reconstruction.images.items()
        if image.has_pose
    }


def _solve_flight(flight_directory):
    """Print the times, and return the speed-up, the mosaic's scene, and the poses of COLMAP and of spadmap."""
    # This also reads the tags, aligns the bands and adjusts the radiometry, none of which COLMAP does.
    seconds, (scene,) = measure_min_seconds(lambda: open_scenes([flight_directory], InputOptions(threads=1)), 2)
    baseline_seconds, baseline_poses = _solve_with_colmap(
        [frame.source.capture for frame in scene.frames], scene.grid.crs
    )
    poses = {
        index: Pose(frame.camera.position, frame.camera.compute_directions) for index, frame in enumerate(scene.frames)
    }
    speedup = baseline_seconds / seconds
    print(f"    seconds {baseline_seconds:.2f} {seconds:.2f} {speedup:.1f}x; frames {len(baseline_poses)} {len(poses)}")
    return speedup, scene, baseline_poses, poses


def _match_sift(frames):
    """Return, by pair of frames, the undistorted pixels (frame, match, 2) of OpenCV's SIFT matches."""
    features = []
    for frame in frames:
        image, scale = _read_image(frame)
        keypoints, descriptors = cv2.SIFT.create(_SIFT_FEATURE_COUNT).detectAndCompute(image, None)
        features.append(((cv2.KeyPoint.convert(keypoints) + 0.5) / scale - 0.5, descriptors))
    matches = {}
    for first, second in combinations(range(len(frames)), 2):
        neighbours = cv2.BFMatcher().knnMatch(features[first][1], features[second][1], 2)
        distinct = [best for best, second_best in neighbours if best.distance < 0.7 * second_best.distance]
        if len(distinct) >= _MIN_MATCH_COUNT:
            pixels = [(features[first][0][match.queryIdx], features[second][0][match.trainIdx]) for match in distinct]
            matches[first, second] = np.array(pixels, float).transpose(1, 0, 2)
    return matches


def _measure_ray_distance(poses, matches):
    """Return the median distance in metres at which the two rays of a match pass each other."""
    distances = []
    for (first, second), pixels in matches.items():
        if first in poses and second in poses:
            normals = np.cross(poses[first].compute_directions(pixels[0]), poses[second].compute_directions(pixels[1]))
            baseline = poses[second].position - poses[first].position
            distances.append(np.abs(normals @ baseline) / np.linalg.norm(normals, axis=1))
    return float(np.median(np.concatenate(distances)))


def _measure_ground_error(poses, survey, crs):
    """Return the RMS distance in metres at which the poses' rays pass the true ground points of their pixels."""
    plan = survey.plan
    size = np.array(plan.frame_shape[::-1])
    pixels = size * np.stack(np.meshgrid(*[np.linspace(0.1, 0.9, 5)] * 2), axis=-1).reshape(-1, 2)
    rays = np.column_stack([(pixels - size / 2) / plan.focal_length, np.ones(len(pixels))])
    distances = []
    for index, pose in poses.items():
        truth = survey.captures[index]
        directions = rays @ truth.attitude.compute_rotation().T
        directions /= -directions[:, 2:]
        descents = survey.landscape.terrain.intersect_rays(truth.position, directions[:, 0], directions[:, 1])
        east, north, up = (truth.position + descents[:, None] * directions).T
        offsets = np.column_stack([*transform(LOCAL_CRS, crs, east, north), up + DATUM_ALTITUDE]) - pose.position
        estimated = pose.compute_directions(pixels)
        distances.append(np.linalg.norm(np.cross(offsets, estimated), axis=1) / np.linalg.norm(estimated, axis=1))
    return float(np.sqrt(np.mean(np.square(distances))))


def benchmark_poses() -> bool:
    """Compare the time and the accuracy of a flight's camera poses with `pycolmap`'s, with spatial matching."""
    print("\nA flight's camera poses, from green frames of 640 pixels. Each line has pycolmap's figure, then ours")
    if not find_spec("pycolmap"):
        return report_missing_dependency("pycolmap")
    cv2.setNumThreads(1)
    print("  a simulated hill, with RTK")
    plan = select_size(SurveyPlan(3, 4, frame_shape=(480, 640)), tiny=SurveyPlan(2, 3, frame_shape=(240, 320)))
    survey = simulate_survey(HILLY_CROP, plan)
    with make_temp_directory() as directory:
        write_survey(survey, directory)
        speedup, scene, *pose_sets = _solve_flight(directory)
    errors = [[_measure_ground_error(poses, survey, scene.grid.crs) for poses in pose_sets]]
    print("    RMS error on the ground {:.3f} {:.3f} m".format(*errors[-1]), flush=True)
    if HAS_REAL_DATA and not IS_TINY:
        print("  rededge-p-four-lines")
        speedup, scene, *pose_sets = _solve_flight(SHARED_DATA_DIRECTORY / "drone" / "rededge-p-four-lines")
        matches = _match_sift([frame.source.capture.reference for frame in scene.frames])
        errors.append([_measure_ray_distance(poses, matches) for poses in pose_sets])
        print("    median distance between the rays of OpenCV's SIFT matches {:.4f} {:.4f} m".format(*errors[-1]))
    is_accurate = all(error <= _MAX_ERROR_RATIO * baseline_error for baseline_error, error in errors)
    return check_speedup(speedup, 8) and is_accurate
