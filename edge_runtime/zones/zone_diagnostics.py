"""The findings about a single zone. Their messages, joined by semicolons, are a zone table's `note` column."""

from edge_runtime.core.diagnostics import DiagnosticType, Severity

NO_OUTLINE = DiagnosticType("zone-no-outline", Severity.NOTE, "no usable outline")
NARROWER_THAN_PIXEL = DiagnosticType("zone-narrower-than-pixel", Severity.NOTE, "narrower than a pixel")
OFF_MAP = DiagnosticType("zone-off-map", Severity.NOTE, "off the map")
PARTLY_OFF_MAP = DiagnosticType("zone-partly-off-map", Severity.NOTE, "partly off the map")
NO_PLANTS = DiagnosticType("zone-no-plants", Severity.NOTE, "no plants")
OUTSIDE_DOMAIN = DiagnosticType("zone-outside-domain", Severity.NOTE, "mostly unlike the model's training data")
THIN_CANOPY = DiagnosticType("zone-thin-canopy", Severity.NOTE, "too thin a canopy to rank")
PALER_THAN_READINGS = DiagnosticType("zone-paler", Severity.NOTE, "{bound}: paler than the model's readings")
TOUCHING_LEAVES = DiagnosticType("zone-touching-leaves", Severity.NOTE, "seems to hold several leaves that touch")
LOW_COVER = DiagnosticType(
    "zone-low-cover", Severity.NOTE, "under half the usual cover, so the mean is only of the plants that are left"
)
SMALL_ZONE = DiagnosticType(
    "zone-small", Severity.NOTE, "small against the position error, so the value may be a neighbour's"
)
UNSAMPLED_BLOCK = DiagnosticType(
    "zone-unsampled-block", Severity.NOTE, "its block has no readings, so its figures only rank it within that block"
)
