"""Reads field boundaries from ISO 11783-10 task data: TASKDATA.XML, or a zip file that contains it."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement
from xml.parsers import expat

import shapely

from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.geodesy import unwrap_longitudes
from edge_runtime.core.polygon_repair import repair_polygon
from edge_runtime.io.text import check_file
from edge_runtime.io.vector.options import VECTOR_FORMATS

MAX_TASK_BYTES = 30_000_000  # of a task's XML files together; about half a million points
_MAX_TAG_COUNT = 1_000_000  # bounds the parsing time of a file of very short elements
_MAX_DEPTH = 32  # the schema nests 7 levels deep
_TASK_FILE_NAME = "taskdata.xml"
_TASK_ROOT = "ISO11783_TaskData"
_EXTERNAL_ROOT = "XFC"
# The elements that are kept, by parent. Polygons of treatment zones and guidance patterns have other parents.
_CHILD_TAGS = {
    "": (_TASK_ROOT, _EXTERNAL_ROOT),
    _TASK_ROOT: ("PFD", "XFR"),
    _EXTERNAL_ROOT: ("PFD",),
    "PFD": ("PLN", "LSG"),
    "PLN": ("LSG",),
    "LSG": ("PNT",),
}
# PolygonType and LineStringType codes, from the schema of version 4.3.
_BOUNDARY_TYPES = ("1",)
_FIELD_PART_TYPES = ("9", "10")  # main field and headland
_EXCLUDED_TYPES = ("3", "4", "5", "6", "11", "12")  # water, building, road, obstacle, buffer zone and windbreak
_EXTERIOR_TYPES = ("1",)
_OBSTACLE_LINE_TYPE = "9"
_INTERIOR_TYPES = ("2", _OBSTACLE_LINE_TYPE)
_MIN_RING_POINTS = 3


class Partfield(NamedTuple):
    """A PFD element. `outline` is in longitude and latitude on WGS 84, without the excluded areas."""

    id: str
    name: str
    outline: shapely.Geometry


def is_task_data(path: Path) -> bool:
    """Return whether `path` is an XML file, or a zip file that contains a TASKDATA.XML."""
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with _open_archive(path) as archive:
            return bool(_list_task_members(archive))
    return path.suffix.lower() == ".xml"


def read_partfields(path: Path) -> list[Partfield]:
    """Return the partfields of `path` that have a boundary.

    Raises
    ------
    InputError
        If there is none, or the XML is malformed, declares a document type or exceeds `MAX_TASK_BYTES`.
    """
    if path.suffix.lower() == ".zip":
        with _open_archive(path) as archive, prefix_errors(path):
            names = _list_task_members(archive)
            if len(names) > 1:
                raise InputError(f"it contains {len(names)} TASKDATA.XML files; extract it, and give one of them")
            task_file = zipfile.Path(archive, names[0])
            elements = _read_partfield_elements(task_file, zipfile.Path(archive, names[0].removesuffix(task_file.name)))
    else:
        check_file(path, MAX_TASK_BYTES)
        with prefix_errors(path):
            elements = _read_partfield_elements(path, path.parent)
    with prefix_errors(path):
        partfields = [partfield for partfield in map(_build_partfield, elements) if partfield.outline]
    if not partfields:
        raise InputError(f"{path}: no field (PFD) has a boundary polygon (PLN); export the task with its boundaries")
    return partfields


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # RuntimeError: an encrypted member
        raise InputError(f"{path}: cannot be read as a zip file: {error}") from error


def _list_task_members(archive: zipfile.ZipFile) -> list[str]:
    return [name for name in archive.namelist() if PurePosixPath(name).name.lower() == _TASK_FILE_NAME]


def _read_partfield_elements(task_file: Traversable, directory: Traversable) -> list[Element]:
    """Return the PFD elements of `task_file`, and of the PFD files in `directory` that it references."""
    content = _read_bytes(task_file, MAX_TASK_BYTES)
    remaining_bytes = MAX_TASK_BYTES - len(content)
    root = _parse_xml(content)
    elements = root.findall("PFD")
    stems = dict.fromkeys(reference.get("A", "").upper() for reference in root.findall("XFR"))
    files = {file.name.upper(): file for file in directory.iterdir()} if stems else {}
    for name in (f"{stem}.XML" for stem in stems if stem.startswith("PFD")):
        if name not in files:
            raise InputError(f"it references {name[:40]}, which is not in its directory; copy the whole directory")
        with prefix_errors(name):
            content = _read_bytes(files[name], remaining_bytes)
            remaining_bytes -= len(content)
            elements += _parse_xml(content).findall("PFD")
    return elements


def _read_bytes(file: Traversable, max_bytes: int) -> bytes:
    with file.open("rb") as stream:
        content = stream.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"its XML is over the limit of {MAX_TASK_BYTES // 10**6} MB; export fewer fields")
    return content


def _parse_xml(content: bytes) -> Element:
    """Return the root element, with only the descendants that `_CHILD_TAGS` lists."""
    if content.count(b"<") > _MAX_TAG_COUNT:
        raise InputError(f"it is over the limit of {_MAX_TAG_COUNT:,} XML tags; export fewer fields")
    document = Element("")
    stack: list[Element | None] = [document]

    def handle_start_tag(qualified_tag: str, attributes: dict[str, str]) -> None:
        _, _, tag = qualified_tag.rpartition(":")
        parent = stack[-1]
        if parent is document and tag not in _CHILD_TAGS[""]:
            raise InputError(f"its root element is {tag[:40]!r}, not {_TASK_ROOT}; the formats are {VECTOR_FORMATS}")
        if len(stack) > _MAX_DEPTH:
            raise InputError(f"its elements are nested over the limit of {_MAX_DEPTH} levels")
        if parent is not None and tag in _CHILD_TAGS.get(parent.tag, ()):
            stack.append(SubElement(parent, tag, attributes))
        else:
            stack.append(None)

    def reject_doctype(*_: object) -> None:
        raise InputError("it has a DOCTYPE, which can declare entities and is not allowed in ISOXML")

    parser = expat.ParserCreate()
    parser.StartElementHandler = handle_start_tag
    parser.EndElementHandler = lambda _: stack.pop()
    parser.StartDoctypeDeclHandler = reject_doctype
    try:
        parser.Parse(content, True)
    except InputError:
        raise
    except (expat.ExpatError, LookupError, ValueError) as error:  # the last two are for unsupported encodings
        raise InputError(f"cannot be read as ISOXML: {error}") from error
    return document[0]


def _build_partfield(element: Element) -> Partfield:
    field_id = element.get("A", "")
    with prefix_errors(f"field {field_id}"):
        outline = _build_outline(element)
    return Partfield(field_id, element.get("C", "").strip() or field_id, outline)


def _build_outline(field: Element) -> shapely.Geometry:
    """Return the boundary of a PFD element without its excluded areas. It is empty if there is no boundary."""
    polygons = field.findall("PLN")
    boundaries = _filter_types(polygons, _BOUNDARY_TYPES)
    # Some writers put rings directly under the PFD, or an interior ring in a PLN of its own.
    candidates = [*(boundaries or _filter_types(polygons, _FIELD_PART_TYPES)), field]
    included = [polygon for polygon in candidates if _list_rings(polygon, _EXTERIOR_TYPES)]
    if not included:
        return shapely.Polygon()
    excluded = [polygon for polygon in candidates if polygon not in included] + _filter_types(polygons, _EXCLUDED_TYPES)
    first_ring = _build_ring(_list_rings(included[0], _EXTERIOR_TYPES)[0])
    origin_longitude, *_ = first_ring.bounds
    parts = [_build_area(polygon, origin_longitude) for polygon in included]
    # A boundary inside another is a hole, but a main field inside its headland is not.
    outline = repair_polygon(shapely.GeometryCollection(parts)) if boundaries else shapely.union_all(parts)
    exclusions = shapely.union_all([_build_area(polygon, origin_longitude) for polygon in excluded])
    return outline.difference(exclusions) if exclusions else outline


def _filter_types(elements: list[Element], type_codes: tuple[str, ...]) -> list[Element]:
    return [element for element in elements if element.get("A") in type_codes]


def _list_rings(polygon: Element, type_codes: tuple[str, ...]) -> list[Element]:
    return _filter_types(polygon.findall("LSG"), type_codes)


def _build_area(polygon: Element, origin_longitude: float) -> shapely.Geometry:
    """Return the exterior rings of `polygon` without its interior rings, or the interior rings if it has no others."""

    def combine_rings(type_codes: tuple[str, ...]) -> shapely.Geometry:
        rings = shapely.GeometryCollection(list(map(_build_ring, _list_rings(polygon, type_codes))))
        return repair_polygon(unwrap_longitudes(rings, origin_longitude))

    exterior = combine_rings(_EXTERIOR_TYPES)
    interior = combine_rings(_INTERIOR_TYPES)
    return exterior.difference(interior) if exterior else interior


def _build_ring(line: Element) -> shapely.Geometry:
    points = [(_parse_degrees(point, "D", 180), _parse_degrees(point, "C", 90)) for point in line]
    if len(points) >= _MIN_RING_POINTS:
        return shapely.Polygon(points)
    if line.get("A") == _OBSTACLE_LINE_TYPE:  # an obstacle that is a point or a line has no area
        return shapely.Polygon()
    raise InputError(f"a ring (LSG) has {len(points)} points; expected at least {_MIN_RING_POINTS}")


def _parse_degrees(point: Element, attribute: str, limit: float) -> float:
    if point.get("J"):
        raise InputError("its points are in a binary file, which is not supported; export it as ISOXML version 3")
    text = point.get(attribute, "")
    try:
        degrees = float(text)
    except ValueError:
        degrees = math.nan
    if not abs(degrees) <= limit:
        raise InputError(f"a point (PNT) has {attribute}={text[:40]!r}; expected degrees from -{limit} to {limit}")
    return degrees
