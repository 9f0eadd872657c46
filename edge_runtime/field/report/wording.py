"""What a report tells a grower about each diagnostic, by its code.

A stored map keeps codes but no parameters, so the sentences have no fields. They state the effect on the result, and
give no option, command or advice for a pilot. Every code in `edge_runtime` is in `SENTENCES` or in `OMITTED_CODES`.
"""

from collections.abc import Iterable

from edge_runtime.core.diagnostics import Diagnostic

CONTROLLER_SENTENCE = "Check the rates and the unit on your controller before you spread."
# Each sentence, and the codes that it stands for.
_CODES_BY_SENTENCE = {
    # The images.
    "Part of the ground lay in the shadow of a cloud, and has no values.": "cloud-shadow",
    "Weeds and grass between the plants were left out.": "weeds-excluded",
    "Some photographs could not be used, so there may be gaps.": "captures-omitted files-unreadable field-partial",
    "Some ground was photographed too poorly to rely on.": "field-refly",
    "Parts of the images were too bright to read, and have no values.": "saturated white-saturated",
    "So much of the images was too bright to read that only the darker plants are left.": "heavily-saturated",
    "The light changed during the survey, so some stripes or patches may come from the light and not from the crop.": (
        "light-changed-between-captures light-changed-after-panel"
    ),
    "The light on the day was not measured exactly, so all values may be somewhat too high or too low.": (
        "panel-stale panel-reflectance-unknown panel-skipped panel-flat light-sensor-uncalibrated light-sensor-shaded "
        "possible-radiance level-unknown exposure-unstated white-not-applied"
    ),
    "Some photographs were taken at a slant, which makes values and positions there less exact.": "camera-tilted",
    "Values along the edges of plants may be wrong.": "alignment-reused alignment-unmeasured bands-misaligned",
    "Some facts about the camera had to be assumed, so the values are less certain than stated.": (
        "bands-matched-by-name byte-order-assumed texture-size-unknown support-size-unknown"
    ),
    "Single spots on the map vary more than the plants do, so judge by whole plants.": "support-too-small",
    "The plants cover so little ground that soil may affect their values.": "cover-sparse",
    "Photographs of the same spot disagree nearly as much as different spots do, so do not act on the pattern.": (
        "pattern-unclear"
    ),
    "The survey lies outside the boundary of the field.": "outside-boundary",
    "This is a simulated example, not a real survey.": "scene-simulated",
    # Positions.
    "The survey has no positions on the ground, so find each spot by the picture.": "not-georeferenced",
    "The positions recorded in flight were less exact than usual, so check each spot against the picture.": (
        "gps-disagrees height-disagrees"
    ),
    "The direction of north had to be worked out from the sunlight, so check the picture against a landmark.": (
        "camera-turned"
    ),
    # Leaves on a scanner.
    "Some leaves touch, and are counted as one.": "leaves-unseparated",
    "Some leaves touch, so check their outlines and numbers in the picture.": "leaves-split",
    "At least one numbered leaf has no green tissue.": "leaf-colourless",
    "White parts of leaves look like the background, and may have been missed.": "stage-hides-white-tissue",
    "Part of the scan was too dark to read, and has no values.": "white-partly-unlit",
    "Part of the leaves could not be read, and has no values.": "leaf-area-lost",
    # The model.
    "Check the survey before concluding that the ground is bare.": "no-plants",
    "In tests, this method told pale plants from dark ones poorly. More meter readings would improve it.": "model-weak",
    "Most of these plants are unlike any that the method was set up for.": "model-misfit",
    "The method was first set up on other data than these plants, such as simulated leaves.": "model-lineage",
    "About 10 to 30 meter readings from this crop would put the map on the meter's scale.": (
        "ranking-unadapted ranking-other-field ranking-other-subject"
    ),
    "The meter readings are of another day, so they do not set the scale of this survey.": (
        "ranking-other-day ranking-distant-day ranking-other-image"
    ),
    "The light on the day was not measured well enough to put the map on the meter's scale.": (
        "ranking-calibration-unstated ranking-no-panel ranking-sensor-model"
    ),
    "No leaf is known to have been measured in this field, so the stated error is that of a new field.": (
        "field-unsampled"
    ),
    "No leaf is known to have been measured on this day, which the stated error allows for.": "day-unsampled",
    "The day's meter readings come from several fields, which the stated error allows for.": "several-fields",
    "It is not known whether the meter readings behind these values are of this crop and this day.": (
        "scope-unrecorded scope-uncompared"
    ),
    "No leaf was measured in some blocks, which may be another crop, so those have no values here.": "blocks-unsampled",
    # The change.
    "The two surveys could not be lined up exactly, so a small change may come from a neighbouring plant.": (
        "map-not-coregistered"
    ),
    "Only the order of the plants within the field is compared, so a change of the whole field would not show.": (
        "ranks-compared"
    ),
    "The two surveys were put on the meter's scale separately, which may explain a small change.": "different-models",
    "There is more grass or weed than before, so only whole plants are counted as lost.": "new-ground-cover",
    "Part of the crop changed so much that it cannot be compared. Look at it in the field.": "crop-left-domain",
    # The prescription.
    "Blocks in which no leaf was measured get the standard rate.": "unsampled-block-fallback",
    "In blocks where no leaf was measured, the rates only follow the order of that block's own plants.": (
        "unsampled-block-ranked"
    ),
    "Small differences in rate between neighbouring areas may not be real.": "cells-near-break error-exceeds-dead-band",
    "At least one block gets a single rate throughout.": "single-class",
    "Each block is compared with its own best part, so a block that is short everywhere gets too little.": (
        "best-crop-reference"
    ),
    "Look at the very pale areas before you spread, as their cause may not be nitrogen.": "paler-cells",
    "Ground that could not be judged or located well gets the standard rate.": "cells-outside-domain misplaced-cells",
    "These rates give paler plants less, not more.": "rising-rates",
    "The rates follow a ranking, which does not say whether even the palest plants are short.": "ranked-cells",
    "The edges between rates may be a few metres off on the ground.": "prescription-position-error coarse-isoxml-grid",
    "Some small patches got the higher rate of their neighbour, so that the controller can load the file.": (
        "patches-merged"
    ),
    "The well-fertilised strip is narrow, so its value may include its neighbours.": "small-reference",
    CONTROLLER_SENTENCE: ("not-field-tested unconfirmed-layout many-polygons grid-crosses-antimeridian"),
}
SENTENCES = {code: sentence for sentence, codes in _CODES_BY_SENTENCE.items() for code in codes.split()}

_CODES_BY_OMISSION_REASON = {
    "the report states it once, from the map's own figures": (
        "thin-canopy outside-domain paler-than-readings no-overlap region-uncertain more-regions-uncertain "
        "field-ground-untied map-caution"
    ),
    "the table of zones shows it, or the report states it from the zones' rows": (
        "zone-no-outline zone-narrower-than-pixel zone-off-map zone-partly-off-map zone-no-plants zone-outside-domain "
        "zone-thin-canopy zone-paler zone-touching-leaves zone-low-cover zone-small zone-unsampled-block "
        "zone-note-count ranked-zones ranked-series reference-unmeasured best-zones-reference "
        "zones-within-assumed-error zones-within-measured-error"
    ),
    "it is a routine step of the processing, with no effect on a decision": (
        "brightness-matched objects-excluded read-as-percent map-shifted field-blended"
    ),
    "it is about the rows of a table of spectra, which no map has": (
        "rows-without-interval rows-paler rows-outside-domain rows-undefined rows-thin rows-matched-by-name"
    ),
    "it is about one frame's table in a message, which no report shows": "provisional",
    "it is about a sampling plan, which no report shows": (
        "narrow-blocks plan-without-image blocks-without-plots blocks-without-plants plan-position-error "
        "uncertain-regions-avoided places-in-uncertain-regions"
    ),
    "it is about making or naming plots, and is for whoever runs the command": (
        "block-without-rows block-rows trees-inherited segments-inherited rows-unverified hedges cut-outlines "
        "blocks-without-crowns plots-numbered plots-named design-table-layout design-joined-by-position "
        "design-joined-by-number design-incomplete grid-orientation"
    ),
}
OMITTED_CODES = frozenset(code for codes in _CODES_BY_OMISSION_REASON.values() for code in codes.split())
_UNKNOWN_SENTENCE = "The survey carries a technical remark that this report cannot explain. Ask whoever made the map."


def describe_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[str]:
    """Return the distinct sentences for `diagnostics`. A code of another release, or none, gets a general sentence."""
    codes = (diagnostic.code for diagnostic in diagnostics if diagnostic.code not in OMITTED_CODES)
    return list(dict.fromkeys(SENTENCES.get(code, _UNKNOWN_SENTENCE) for code in codes))
