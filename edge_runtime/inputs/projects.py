"""Recognition of photogrammetry project directories, which contain one reflectance product among many other files."""

import re
from collections.abc import Iterable
from pathlib import Path

_PRODUCT_PREFIXES = ("odm_orthophoto/", "4_index/reflectance/", "map/result_")  # ODM, Pix4D and DJI Terra
_MAX_PRODUCT_DEPTH = 3  # path components from a project directory to its mosaic
_BY_PRODUCTS = re.compile(
    "|".join(
        [
            # Pix4D. Its mosaic is colour-balanced, and each band is there again as an index.
            r"/(1_initial|2_densification|3_dsm_ortho|4_index/(indices|project_data|reflectance/[^/]+))/",
            r"_(transparent|noalpha)_mosaic_[^/]*$",
            # ODM
            r"/(opensfm|odm_(dem|texturing[^/]*|meshing|georeferencing|filterpoints|report)|orthophoto_tiles)/",
            r"/submodels/submodel_\d+/",
            r"/odm_orthophoto[._](original|render|cut|feathered)[^/]*$",
            r"/index_map[^/]*/",  # DJI Terra
            r"\.files/",  # Metashape
        ]
    ),
    re.IGNORECASE,
)


def is_by_product(path: Path) -> bool:
    """Return whether `path` is a stitcher's intermediate file or secondary product."""
    return bool(_BY_PRODUCTS.search(path.absolute().as_posix()))


def find_project_directories(mosaic_paths: Iterable[Path]) -> set[Path]:
    """Return the project directories that contain `mosaic_paths`. The raw frames in one are its mosaic's sources."""
    mosaic_by_directory = {path.absolute().parent: path.absolute() for path in mosaic_paths}
    return {
        directory
        for mosaic_path in mosaic_by_directory.values()
        for directory in mosaic_path.parents[:_MAX_PRODUCT_DEPTH]
        if _is_project_directory(directory, mosaic_path)
    }


def _is_project_directory(directory: Path, mosaic_path: Path) -> bool:
    relative_path = mosaic_path.relative_to(directory).as_posix().lower()
    return relative_path.startswith(_PRODUCT_PREFIXES) or any(directory.glob("*.psx"))
