"""Tests of formula parsing and evaluation, and of the vegetation indices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.core.errors import FormulaError
from edge_runtime.features.formula import Channel, parse_formula
from edge_runtime.features.indices import ALIASES, INDICES

LEAF_REFLECTANCE = {"blue": 0.04, "green": 0.1, "red": 0.05, "rededge": 0.25, "nir": 0.5}
# Calculated from the formulas in the papers' tables, for LEAF_REFLECTANCE.
EXPECTED_VALUES = {
    "ARI": 6, "ARI_RATIO": 2.5, "CIRE": 1, "DVI": 0.45, "EVI": 0.75, "EVI2": 0.694444, "GCI": 4, "GNDVI": 0.666667,
    "GOSAVI": 0.610526, "GREEN_RED": 2, "GRRI": 0.4, "GRVI": 0.333333, "LCI": 0.454545, "MARI": 3, "MARI_RATIO": 1.25,
    "MCARI": 0.85, "MGRVI": 0.6, "MSAVI": 0.683772, "MSR": 2.713602, "MTCI": 1.25, "MTVI": 0.4275, "NDCI": 0.666667,
    "NDGI": 0.428571, "NDRE": 0.333333, "NDVI": 0.818182, "NDWI": -0.666667, "NLI": 0.666667, "OSAVI": 0.633803,
    "OSAVI_116": 0.735211, "PSRI": -0.1, "RDVI": 0.606780, "REOSAVI": 0.318681, "RGRI": 0.5, "RVI": 10, "RVI2": 5,
    "SAVI": 0.642857, "SIPI": 1.022222, "SRI": 2, "TCARI": 0.15, "TVI": 29, "TVI_RE": 35, "VDVI": 0.379310,
    "WDRVI": 0.090909,
}  # fmt: skip


def evaluate_formula(text, **bands):
    values = {Channel(name): np.array([number], np.float32) for name, number in (LEAF_REFLECTANCE | bands).items()}
    return float(parse_formula(text).compute_values(values)[0])


@pytest.mark.parametrize("name", [*INDICES, *ALIASES])
def test_index_matches_reference_value(name):
    assert evaluate_formula(name.lower()) == pytest.approx(EXPECTED_VALUES[ALIASES.get(name, name)], rel=1e-5)


def test_formula_combines_indices_bands_and_functions():
    assert evaluate_formula("-sqrt(abs(NDWI)) + log(exp(NIR)) * red^0.5") == pytest.approx(
        -((2 / 3) ** 0.5) + 0.5 * 0.05**0.5
    )


def test_channel_symbols_are_parsed():
    channels = parse_formula("R550.5 / D720 + s800 - nir_second_moment * R670_contrast").channels
    assert list(map(str, channels)) == ["R550.5", "D720", "S800", "nir_second_moment", "R670_contrast"]


@pytest.mark.parametrize("text", ["red / red", "1 / (1 / red)", "exp(log(red))", "sqrt(red - 1)", "(red / red) ^ 0"])
def test_undefined_intermediate_value_gives_nan(text):
    assert np.isnan(evaluate_formula(text, red=0))


@pytest.mark.parametrize(
    "text",
    ["__import__('os')", "nir.real", "nir[0]", "nir if red else 1", "swir", "nir +", "", "3", "'a' * nir", "nir < red",
     "sqrt(nir, red)", "True + nir", "-" * 200 + "nir", "(" * 400 + "nir" + ")" * 400, "nir+" * 1000 + "nir"],
)  # fmt: skip
def test_invalid_formula_is_rejected(text):
    with pytest.raises(FormulaError):
        parse_formula(text)


@pytest.mark.slow
@given(st.lists(st.sampled_from([*"+-*/^(),. e\0[", "nir", "NDVI", "log", "2", "9" * 50, "1e999", "1j"])).map("".join))
def test_arbitrary_text_is_rejected_or_never_infinite(text):
    try:
        result = evaluate_formula(text)
    except FormulaError:
        return
    assert not np.isinf(result)
