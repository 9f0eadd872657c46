"""Prediction for one input, which distinguishes paler plants and thin canopy from out-of-domain samples."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.features.mask import NDVI_LIMITS
from edge_runtime.model.applicability import Applicability
from edge_runtime.model.evidence import EvidenceReader
from edge_runtime.model.model import Model, SamplePredictions
from edge_runtime.model.pallor import PallorTest, derive_pallor_scale, is_chlorophyll
from edge_runtime.model.projected_model import project_model
from edge_runtime.model.thin_canopy import SampleContext, find_thin_canopy


class CheckedPredictions(NamedTuple):
    """Predictions, with whether each sample is thin canopy. `is_thin` is None if that was not checked."""

    predictions: SamplePredictions
    is_thin: np.ndarray | None


class Estimator:
    """Computes the estimates of maps and tables alike.

    Parameters
    ----------
    model : Model
        The loaded model.
    input_bands : sequence of Band
        The bands of the scene or table.
    is_ranking : bool
        Whether the estimates have no unit.
    is_leaves : bool
        Whether the samples are of single leaves, and not of a canopy.
    is_masked : bool
        Whether every sample is known to be plant, so that one with a low NDVI is dead tissue and not ground.

    Attributes
    ----------
    evidence_reader : EvidenceReader
        Its `inputs` define the rows of the tables that `predict_table` takes.
    pallor : PallorTest or None
        None if the target is not chlorophyll.
    """

    def __init__(
        self, model: Model, input_bands: Sequence[Band], *, is_ranking: bool, is_leaves: bool, is_masked: bool
    ) -> None:
        card = model.card
        self._model = model
        self.checks_thin_canopy = is_ranking and not is_leaves and is_chlorophyll(card.target, card.unit)
        scale = derive_pallor_scale(card, model.typical_value, input_bands)
        band_names = []
        if self.checks_thin_canopy:
            band_names = ["red", "nir", "green", "rededge"]
        elif not is_leaves or (is_masked and scale):
            band_names = ["red", "nir"]
        self._projected_model = project_model(model)
        self.evidence_reader = EvidenceReader(
            card.inputs,
            input_bands,
            scale.bands if scale else None,
            band_names,
            self._projected_model.weights if self._projected_model else None,
        )
        min_ndvi = card.domain.least_ndvi
        if min_ndvi is None and is_leaves:  # a card of format 1, under which such tissue had no estimate
            min_ndvi = NDVI_LIMITS[0]
        divisor = model.typical_value if is_ranking else None
        self.pallor = scale and PallorTest(
            card, scale, divisor, is_leaves=is_leaves, min_ndvi=min_ndvi if is_masked else None
        )

    @property
    def paler_than(self) -> float | None:
        """The lowest estimate that the training readings support, or None if the target is not chlorophyll."""
        return self.pallor.bound if self.pallor else None

    @property
    def paler_bound(self) -> float:
        """`paler_than`, or -inf so that no estimate compares as paler."""
        return self.pallor.bound if self.pallor else -math.inf

    def predict_table(
        self, table: np.ndarray, applicability: Applicability, context: SampleContext | None = None
    ) -> CheckedPredictions:
        """Predict the samples of a table, and flag those that are paler, thin or out of the domain.

        Parameters
        ----------
        table : ndarray
            Each sample's mean channels, laid out by `evidence_reader.inputs`. Its feature rows are overwritten.
        applicability : Applicability
            From `Model.assess_applicability`.
        context : SampleContext, optional
            The surroundings of each sample in an image. It is used only if the target is chlorophyll.

        Returns
        -------
        CheckedPredictions
            The values, half-widths and flags by sample.
        """
        model_table = table[: self._model.card.inputs.table_row_count]
        if self._projected_model:
            values, flags = self._projected_model.predict_flagged(table)
            self._model.apply_applicability(values, flags, applicability)
        else:
            values, flags = self._model.predict_flagged(model_table, applicability)
        evidence = self.evidence_reader.read_evidence(table)
        is_thin = None
        if self.pallor:
            self.pallor.rank_flagged_samples(values, flags, evidence)
            if self.checks_thin_canopy:
                is_thin = find_thin_canopy(evidence, self.evidence_reader.bands.get("rededge"), context)
            if context:
                is_yellow = context.compute_chlorosis_mask(evidence)
                self.pallor.mark_paler(values, flags, is_yellow)
                is_thin = None if is_thin is None else is_thin & ~is_yellow
            if is_thin is not None and is_thin.any():
                self.pallor.mark_out_of_domain(values, flags, is_thin)
        half_widths = self._model.compute_half_widths(model_table, values, flags, applicability, self.paler_bound)
        return CheckedPredictions(SamplePredictions(values, half_widths, flags), is_thin)

    def flag_non_leaves(self, values: np.ndarray, flags: np.ndarray, red: np.ndarray, nir: np.ndarray) -> None:
        """Flag the samples whose NDVI is under the card's `least_ndvi` as out of domain, since they may be ground."""
        min_ndvi = self._model.card.domain.least_ndvi
        if min_ndvi is None:
            return
        is_non_leaf = nir - red < min_ndvi * (nir + red)
        if self.pallor:
            self.pallor.mark_out_of_domain(values, flags, is_non_leaf)
        else:
            flags[is_non_leaf & (flags == 0)] = 1
