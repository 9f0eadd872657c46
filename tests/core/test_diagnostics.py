"""Diagnostic codes: their documentation, and their propagation through stored files to a field map."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import rasterio

from edge_runtime.core.diagnostics import UNKNOWN_CODE, Severity, format_diagnostics
from edge_runtime.core.scene import Grid
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import MapStatistics, build_note_fields
from edge_runtime.mapping.verdict import COVER_SPARSE, decide_verdict
from edge_runtime.receiver.field_summary import summarise_field
from edge_runtime.sensors.alignment.aligner import ALIGNMENT_REUSED
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import METADATA_TAG, open_orthomosaic
from edge_runtime.sensors.quality import SATURATED
from edge_runtime.sensors.reflectance_file import write_reflectance
from tests.support.builders import make_scene
from tests.support.commands import run_cli

ROOT = Path(__file__).parents[2]
SUMMARY_PACKAGES = ("sensors", "flight", "inputs", "features", "model", "mapping", "receiver")
CAUTION = SATURATED(fraction=0.04)


def find_declarations(directory):
    """Return the (code, severity) of each `DiagnosticType` in the modules under `directory`."""
    source = "".join(path.read_text("utf-8") for path in directory.rglob("*.py"))
    declarations = re.findall(r'DiagnosticType\(\s*"([^"]+)",\s*Severity\.(\w+)', source)
    assert len(declarations) == source.count("DiagnosticType(")
    return [(code, severity.lower()) for code, severity in declarations]


@pytest.fixture
def reflectance_path(tmp_path):
    """A file as `calibrate` writes it, of plants with one caution."""
    values = np.tile(np.array([0.09, 0.04, 0.25, 0.5])[:, None, None], (1, 32, 32))
    write_reflectance(make_scene(values, pixel_size=0.05, cautions=(CAUTION,)), tmp_path / "bands.tif")
    return tmp_path / "bands.tif"


@pytest.fixture
def summary(reflectance_path):
    map_path = reflectance_path.with_name("map.tif")
    run_cli("map", reflectance_path, "--out", map_path)
    return MapFile.open(map_path).summary


def remove_codes(path):
    with rasterio.open(path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as dataset:
        metadata = json.loads(dataset.tags()[METADATA_TAG])
        del metadata["codes"]
        dataset.update_tags(**{METADATA_TAG: json.dumps(metadata)})


def blend_summaries(summaries):
    return summarise_field(summaries, Grid((8, 8)), MapStatistics(), np.zeros(2), np.zeros(5), [], None)


def test_codes_are_unique():
    counts = Counter([UNKNOWN_CODE, *(code for code, _ in find_declarations(ROOT / "edge_runtime"))])
    assert [code for code, count in counts.items() if count > 1] == []


def test_manual_lists_every_summary_code_with_its_severity():
    section = (ROOT / "docs/maps.md").read_text("utf-8").partition("## Diagnostic codes")[2]
    documented = dict(re.findall(r"^\| `([a-z-]+)` \| ([a-z ]+) \|", section, re.MULTILINE))
    declared = dict(item for name in SUMMARY_PACKAGES for item in find_declarations(ROOT / "edge_runtime" / name))
    assert documented.keys() == declared.keys()
    assert [code for code, severity in declared.items() if severity not in documented[code]] == []


@pytest.mark.parametrize(
    ("severities", "pixel_count", "expected"),
    [
        ([Severity.NOTE], 1, "ok"),
        ([Severity.NOTE, Severity.CAUTION], 1, "caution"),
        ([Severity.CAUTION], 0, "empty"),
        ([Severity.CAUTION, Severity.UNFIT], 0, "unfit"),
    ],
)
def test_most_severe_diagnostic_sets_the_verdict(severities, pixel_count, expected):
    assert decide_verdict(severities, pixel_count) == expected


def test_scene_caution_reaches_the_summary_with_its_code(summary):
    assert dict(zip(summary.codes, summary.notes, strict=True))["saturated"] == str(CAUTION)


def test_scene_tag_without_codes_keeps_its_cautions(reflectance_path):
    remove_codes(reflectance_path)
    (caution,) = open_orthomosaic([reflectance_path], InputOptions()).metadata.cautions
    assert caution.code == UNKNOWN_CODE
    assert caution.severity == Severity.CAUTION
    assert str(caution) == str(CAUTION)


def test_map_id_does_not_depend_on_codes(reflectance_path, summary):
    remove_codes(reflectance_path)
    map_path = reflectance_path.with_name("uncoded.tif")
    run_cli("map", reflectance_path, "--out", map_path)
    uncoded = MapFile.open(map_path).summary
    assert uncoded.codes != summary.codes
    assert uncoded.id == summary.id


def test_field_map_groups_notes_by_code(summary):
    diagnostics = [ALIGNMENT_REUSED(bands="R"), ALIGNMENT_REUSED(bands="NIR"), COVER_SPARSE(cover=0.01)]
    field = blend_summaries([summary.model_copy(update=build_note_fields([diagnostic])) for diagnostic in diagnostics])
    assert field.codes == ("alignment-reused", "field-blended")
    assert field.notes[0] == str(diagnostics[1])


def test_field_map_keeps_common_notes_of_maps_without_codes(summary):
    notes = format_diagnostics(COVER_SPARSE(cover=cover) for cover in (0.01, 0.02, 0.03))
    field = blend_summaries([summary.model_copy(update={"notes": (note,), "codes": ()}) for note in notes])
    assert field.codes == (UNKNOWN_CODE, "field-blended")
    assert field.notes[0] == notes[-1]
