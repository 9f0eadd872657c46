"""The public names for plots, sampling plans, changes, prescriptions and reports."""

from edge_runtime.field.change import files as change_files
from edge_runtime.field.change.files import ChangeResult
from edge_runtime.field.prescription import files as prescription_files
from edge_runtime.field.prescription.files import PrescriptionResult
from edge_runtime.field.report import page
from edge_runtime.field.sampling import files as sampling_files
from edge_runtime.field.sampling.files import PlanResult
from edge_runtime.zones import plot_files, zone_tables
from edge_runtime.zones.groups import summarise_zones
from edge_runtime.zones.plot_files import PlotResults
from edge_runtime.zones.zone_rows import ZoneRow
from edge_runtime.zones.zone_tables import ZoneTable
from spadmap._keywords import translate_flags

find_rows = translate_flags(plot_files.find_rows)
find_trees = translate_flags(plot_files.find_trees)
grid_plots = translate_flags(plot_files.grid_plots)
write_blocks = translate_flags(plot_files.write_blocks)
map_change = translate_flags(change_files.map_change)
plan_sampling = translate_flags(sampling_files.plan_sampling)
prescribe = translate_flags(prescription_files.prescribe)
write_report = translate_flags(page.write_report, ground="ground=", prescription="prescription=", readings="readings=")
zone_table = translate_flags(zone_tables.zone_table, id="id_field=")

__all__ = [
    "ChangeResult",
    "PlanResult",
    "PlotResults",
    "PrescriptionResult",
    "ZoneRow",
    "ZoneTable",
    "find_rows",
    "find_trees",
    "grid_plots",
    "map_change",
    "plan_sampling",
    "prescribe",
    "summarise_zones",
    "write_blocks",
    "write_report",
    "zone_table",
]
