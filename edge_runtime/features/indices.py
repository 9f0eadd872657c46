"""The vegetation indices of the five papers that the study recipes follow.

Each formula appears once. Where a paper defines a variant of an index, the variant has its own name.
"""

INDICES = {
    "ARI": "1 / green - 1 / rededge",
    "ARI_RATIO": "rededge / green",
    "CIRE": "nir / rededge - 1",
    "DVI": "nir - red",
    "EVI": "2.5 * (nir - red) / (nir + 6 * red - 7.5 * blue + 1)",
    "EVI2": "2.5 * (nir - red) / (nir + 2.4 * red + 1)",
    "GCI": "nir / green - 1",
    "GNDVI": "(nir - green) / (nir + green)",
    "GOSAVI": "1.16 * (nir - green) / (nir + green + 0.16)",
    "GREEN_RED": "green / red",
    "GRRI": "green / rededge",
    "GRVI": "(green - red) / (green + red)",
    "LCI": "(nir - rededge) / (nir + red)",
    "MARI": "(1 / green - 1 / rededge) * nir",
    "MARI_RATIO": "rededge / green * nir",
    "MCARI": "((rededge - red) - 0.2 * (rededge - green)) * rededge / red",
    "MGRVI": "(green ** 2 - red ** 2) / (green ** 2 + red ** 2)",
    "MSAVI": "(2 * nir + 1 - sqrt((2 * nir + 1) ** 2 - 8 * (nir - red))) / 2",
    "MSR": "(nir / red - 1) / sqrt(nir / red + 1)",
    "MTCI": "(nir - rededge) / (rededge - red)",
    "MTVI": "1.5 * (1.2 * (rededge - green) - 2.1 * (red - green))",
    "NDCI": "(rededge - red) / (rededge + red)",
    "NDGI": "(rededge - green) / (rededge + green)",
    "NDRE": "(nir - rededge) / (nir + rededge)",
    "NDVI": "(nir - red) / (nir + red)",
    "NDWI": "(green - nir) / (green + nir)",
    "NLI": "(nir ** 2 - red) / (nir ** 2 + red)",
    "OSAVI": "(nir - red) / (nir + red + 0.16)",
    "OSAVI_116": "1.16 * (nir - red) / (nir + red + 0.16)",
    "PSRI": "(red - green) / nir",
    "RDVI": "(nir - red) / sqrt(nir + red)",
    "REOSAVI": "1.16 * (nir - rededge) / (nir + rededge + 0.16)",
    "RGRI": "red / green",
    "RVI": "nir / red",
    "RVI2": "nir / green",
    "SAVI": "1.5 * (nir - red) / (nir + red + 0.5)",
    "SIPI": "(nir - blue) / (nir - red)",
    "SRI": "nir / rededge",
    "TCARI": "3 * ((rededge - red) - 0.2 * (rededge - green) * rededge / red)",
    "TVI": "0.5 * (120 * (nir - green) - 200 * (red - green))",
    "TVI_RE": "0.5 * (120 * (nir - rededge) - 200 * (red - rededge))",
    "VDVI": "(2 * green - (red + blue)) / (2 * green + (red + blue))",
    "WDRVI": "(0.12 * nir - red) / (0.12 * nir + red)",
}
ALIASES = {"NRI": "GRVI", "RNVI": "NDCI", "RECI": "CIRE", "CIREDEDGE": "CIRE", "MSRI": "MSR"}

# Templates for indices of two texture channels, {a} and {b}.
TEXTURE_INDICES = {
    "NDTI": "({a} - {b}) / ({a} + {b})",
    "DTI": "{a} - {b}",
    "RTI": "{a} / {b}",
    "CDTI": "({a} - {b}) / {b}",
}


def get_index_formula(name: str) -> str | None:
    """Return the formula of the index or alias `name`, in any letter case, or None if it is unknown."""
    return INDICES.get(ALIASES.get(name.upper(), name.upper()))
