"""The simulated files on which the examples in the public docstrings run, and the search for those examples."""

import inspect
from dataclasses import replace
from datetime import timedelta

import numpy as np

import spadmap
from edge_runtime.sensors.reflectance_file import write_reflectance
from spadmap import train
from tests.support.builders import write_rows
from tests.support.commands import run_cli
from tests.support.fields import write_row_crop
from trainer.simulation.orchard import simulate_orchard

_PACKAGES = ("edge_runtime", "spadmap", "trainer")
_CORNER_PIXELS = np.array([(0.1, 0.1), (0.9, 0.1), (0.9, 0.9), (0.1, 0.9)])  # as fractions of the width and height


def write_example_files(directory):
    """Write the files that the examples name: an orchard of 36 trees on two days, with its readings, model and maps."""
    write_orchard_files(directory, 6)
    write_row_crop(directory / "vineyard.tif")


def write_orchard_files(directory, trees_per_side):
    """Write a square orchard's images of two days, its tables, a model adapted to it and both maps."""
    orchard = simulate_orchard(trees_per_side, trees_per_side)
    scene = orchard.scene
    write_reflectance(scene, directory / "orchard.tif")
    later_metadata = replace(scene.metadata, captured_at=scene.metadata.captured_at + timedelta(days=1))
    write_reflectance(scene.copy_with(metadata=later_metadata), directory / "later-orchard.tif")
    orchard.write_readings(directory / "readings.csv")
    orchard.write_readings(directory / "trees.csv", includes_readings=False)
    corners = [scene.grid.transform @ xy for xy in (_CORNER_PIXELS * scene.grid.shape[::-1]).tolist()]
    write_rows(directory / "corners.csv", ["x", "y"], corners)
    run_cli("extract", directory / "orchard.tif", samples=directory / "readings.csv", out=directory / "samples.csv")
    run_cli("adapt", "mavic3m", directory / "samples.csv", target="spad", out=directory / "field.onnx")
    for image_name, map_name in (("orchard.tif", "map.tif"), ("later-orchard.tif", "later.tif")):
        run_cli("map", directory / image_name, model=directory / "field.onnx", out=directory / map_name)


def list_public_objects():
    """Return each public function and class of `spadmap` and `spadmap.train` by its full name."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (spadmap, train)
        for name in module.__all__
        if name != "__version__"
    }


def list_method_docstrings(member):
    """Return the docstrings that this project wrote for the methods of `member`, if it is a class."""
    methods = inspect.getmembers(member, inspect.isroutine) if inspect.isclass(member) else []
    return [
        inspect.getdoc(method)
        for name, method in methods
        if not name.startswith("_")
        and (getattr(method, "__module__", None) or "").startswith(_PACKAGES)
        and method.__doc__
    ]
