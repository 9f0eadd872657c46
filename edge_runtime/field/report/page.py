"""Writes the client report: one offline page for a screen, a phone and A4."""

import base64
import hashlib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from edge_runtime import __version__
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.core.input_types import PathInput, VectorInput
from edge_runtime.field.change.detection import Change
from edge_runtime.field.change.files import open_chronological_maps
from edge_runtime.field.change.series import SeriesRow
from edge_runtime.field.prescription.result import Prescription
from edge_runtime.field.report import sections
from edge_runtime.field.report.figures import FigureRenderer, compute_figure_shape
from edge_runtime.field.report.findings import KeyFigure, build_findings
from edge_runtime.field.report.ground import load_ground_image
from edge_runtime.field.report.rate_map import RateMap, build_rate_map
from edge_runtime.field.report.readings import Reading, read_readings
from edge_runtime.field.report.survey import Survey, build_survey
from edge_runtime.field.report.tables import build_block_table, build_zone_table
from edge_runtime.field.report.terms import Terms, format_survey_day
from edge_runtime.field.report.trust import list_trust_sentences
from edge_runtime.io.outputs import check_derived_output_paths, check_suffix, stage_outputs
from edge_runtime.mapping.map_file import MapInput, to_map_file
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.zone_preview import ZonalResult

_DIRECTORY = Path(__file__).parent
_MAX_PRINTED_ZONE_COUNT = 250  # about five sheets; a longer table is printed only in part
_WORST_PRINTED_ZONE_COUNT = 90  # of such a table


def write_report(
    maps: MapInput | Sequence[MapInput],
    out: PathInput,
    *,
    plots: ZoneOptions | VectorInput | None = None,
    title: str | None = None,
    readings: Sequence[Reading] | PathInput | None = None,
    prescription: Prescription | PathInput | None = None,
    ground: PathInput | None = None,
    zones: ZonalResult | None = None,
    series: Sequence[Sequence[SeriesRow]] | None = None,
    change: Change | None = None,
    overwrite: bool = False,
) -> None:
    """Write a self-contained HTML report of the latest map for a grower, as ``spadmap report`` does.

    Parameters
    ----------
    maps : MapFile, path or a sequence of them
        Maps of one field. They are sorted by capture time if all have one, and are otherwise taken in the order
        given. With several, the report includes the change since the previous map, or why they cannot be compared.
    out : path
        The ``.html`` file.
    plots : ZoneOptions or path, optional
        The plots or trees to list. By default, the leaves of a map of leaves, or patches of a georeferenced map.
    title : str, optional
        The heading, such as the field's name. The date is shown under it.
    readings : path or sequence of Reading, optional
        The meter readings of the latest survey. A table needs a column named as the map's target, such as ``spad``,
        and either positions or a column ``plot``, ``tree``, ``leaf`` or ``zone``.
    prescription : Prescription or path, optional
        The result of `prescribe`, or the directory that it wrote.
    ground : path, optional
        A reflectance image or mosaic, from which the picture of the ground is drawn. By default, the picture is the
        latest map's ``.ground.png``, if that exists.
    zones : ZonalResult, optional
        The zones of the latest map and their rows, if they are already measured.
    series : sequence of sequences of SeriesRow, optional
        The zones' rows on each map, oldest first, if they are already computed.
    change : Change, optional
        The comparison of the last two maps, if it is already computed. `maps` must then be co-registered.
    overwrite : bool
        Whether to replace an existing output.

    Raises
    ------
    SpadmapError
        If an input is invalid, no plot is on the latest map, `prescription` or `ground` does not overlap that map, or
        `out` exists and `overwrite` is false.

    Examples
    --------
    >>> spadmap.write_report("map.tif", "report.html", plots="trees.csv", readings="readings.csv", title="North")
    """
    map_files = list(map(to_map_file, maps if isinstance(maps, Sequence) and not isinstance(maps, str) else [maps]))
    if not map_files:
        raise InputError("maps is empty; expected at least one map")
    if all(map_file.summary.captured_at for map_file in map_files):
        map_files.sort(key=lambda map_file: map_file.summary.captured_at or 0)
    map_files = open_chronological_maps(map_files)
    out = Path(out)
    options = ZoneOptions.from_argument(plots)
    check_suffix(out, ".html")
    check_derived_output_paths(
        [out], [map_file.path for map_file in map_files], overwrite=overwrite, inputs=[options.plots]
    )
    latest_map = map_files[-1]
    if isinstance(readings, PathLike | str):
        readings = read_readings(Path(readings), latest_map)
    # The rates and the image refer to the map as it was given, before any co-registration.
    rate_map = build_rate_map(prescription, latest_map) if prescription else None
    figure_shape = compute_figure_shape(latest_map.grid.shape)
    ground_image = load_ground_image(latest_map, figure_shape, Path(ground) if ground else None)

    survey = build_survey(map_files, options, zones, series, change)
    terms = Terms(survey)
    renderer = FigureRenderer(survey, terms, ground_image)
    page = _render_page(_build_context(survey, terms, renderer, title, readings or (), rate_map))
    with stage_outputs(out.parent) as temp_directory:
        (temp_directory / out.name).write_text(page, "utf-8", newline="\n")


def _build_context(
    survey: Survey,
    terms: Terms,
    renderer: FigureRenderer,
    title: str | None,
    readings: Sequence[Reading],
    rate_map: RateMap | None,
) -> dict[str, object]:
    """Return the variables of report.html. An unusable map is shown only as a photograph, and gets no rates."""
    findings = build_findings(survey, terms, has_readings=bool(readings))
    key_figures = list(findings.key_figures)
    prescription_section = None
    if rate_map and survey.is_usable:
        prescription_section = sections.build_prescription_section(rate_map, renderer)
        caption = f"of {rate_map.product or 'product'} to apply"
        key_figures.append(KeyFigure(sections.sum_product(rate_map.areas, rate_map.unit), caption))
    map_figure = renderer.draw_values() if survey.is_usable else None
    zone_count = len(survey.assessment.zones)
    report_name = f"{terms.trait[:1].upper()}{terms.trait[1:]} report"
    return {
        "title": title or report_name,
        "report_name": report_name if title else None,
        "day": format_survey_day(survey.map_file),
        "source": survey.summary.source,
        "version": __version__,
        "terms": terms,
        "findings": findings,
        "key_figures": key_figures,
        "has_caution": survey.summary.verdict == "caution",
        "map_figure": map_figure,
        "sections": {
            "walk": sections.build_walk_section(survey, terms, renderer, map_figure),
            "change": sections.build_change_section(survey, terms, renderer),
            "prescription": prescription_section,
            "readings": sections.build_readings_section(survey, terms, readings),
        },
        "trust_sentences": list_trust_sentences(survey, terms, has_readings=bool(readings)),
        "block_table": build_block_table(survey, terms),
        "zone_table": build_zone_table(survey, terms),
        "is_ranking": survey.summary.ranking,
        "printed_zone_count": zone_count if zone_count <= _MAX_PRINTED_ZONE_COUNT else _WORST_PRINTED_ZONE_COUNT,
    }


def _render_page(context: dict[str, object]) -> str:
    """Return report.html filled with `context`. Every text is made printable and is escaped."""
    import jinja2  # here, so that `import spadmap` does not load it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_DIRECTORY),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else escape_surrogates(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = (_DIRECTORY / "zone_table.js").read_text("utf-8")
    script_digest = hashlib.sha256(script.encode()).digest()
    return environment.get_template("report.html").render(context, script=script, script_digest=script_digest)
