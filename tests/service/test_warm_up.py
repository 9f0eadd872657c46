"""The compilation of kernels before the service accepts inputs."""

import shutil
import sys

import pytest

from tests.support.builders import make_forest_model, write_file, write_rows
from tests.support.cameras import (
    CaptureSpec,
    make_flight_line,
    make_panel_capture_spec,
    write_dji_capture,
    write_micasense_capture,
    write_sequoia_capture,
)
from tests.support.processes import make_service_process
from trainer.simulation.scans import simulate_leaf_scan, write_specim

pytestmark = pytest.mark.slow

# Runs the CLI, and prints a line whenever a kernel is called with argument types that are new to the process.
COMPILE_LOGGING_SCRIPT = """
from numba.core.dispatcher import Dispatcher
compile = Dispatcher._compile_for_args
Dispatcher._compile_for_args = lambda self, *args: print("compiled kernel", self, flush=True) or compile(self, *args)
from edge_runtime.cli.main import main
main()
"""


def test_kernels_compile_only_during_start_up(tmp_path, field, mosquitto):
    write_file(make_forest_model("NDRE", "nir_contrast", "green / red", pixel_size=0.1), tmp_path / "model.onnx")
    plots_path = write_rows(tmp_path / "t.csv", ["latitude", "longitude"], [CaptureSpec().position])
    for capture_spec in (make_panel_capture_spec(), *make_flight_line(2)):
        write_dji_capture(tmp_path / "forest/card", capture_spec)
    shutil.copy(field / "orchard.tif", tmp_path / "forest/card")
    write_micasense_capture(tmp_path / "starters/card", CaptureSpec())
    write_sequoia_capture(tmp_path / "starters/card", CaptureSpec(2))
    write_specim(tmp_path / "starters/card/tray", "leaves", simulate_leaf_scan()[0])
    forest_profile = {
        "model": "../model.onnx",
        "map": {"support": "15px"},
        "zones": {"plots": str(plots_path), "radius": 2},
    }
    for name, profile in (("forest", forest_profile), ("starters", {"model": None})):
        service = make_service_process(tmp_path / name, mosquitto().url, **profile)
        service.arguments[:3] = sys.executable, "-c", COMPILE_LOGGING_SCRIPT
        with service:
            service.wait_for_log(": map 3,")
        start_up_log, _, mapping_log = service.log.partition("watching")
        assert "compiled kernel" in start_up_log
        assert "compiled kernel" not in mapping_log
