"""A loaded model, which computes estimates from features."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os import fspath
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from edge_runtime.core.arrays import compute_finite_mask
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import BandError, InputError, prefix_errors
from edge_runtime.core.formatting import format_list
from edge_runtime.core.input_types import DataFrameLike, PathInput
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.keywords import OUTPUT_TRANSLATOR, KeywordTranslator
from edge_runtime.core.strict_model import validate_model
from edge_runtime.core.windows import map_threaded
from edge_runtime.io.outputs import check_output_paths, check_suffix, stage_outputs
from edge_runtime.model.applicability import Applicability, InputConditions, assess_applicability
from edge_runtime.model.description import describe_model
from edge_runtime.model.domain import DomainTest, EllipsoidDistance
from edge_runtime.model.engines.linear import LinearEngine
from edge_runtime.model.engines.onnx_runtime import CPU_PROVIDER, RuntimeEngine
from edge_runtime.model.engines.registry import select_fastest_engine
from edge_runtime.model.file import ModelFile, read_model_file
from edge_runtime.model.predictions import Predictions
from edge_runtime.model.starters import resolve_model_path
from edge_runtime.sensors.options import InputOptions

METER_RANGE = (0.0, 99.9)  # the readings that a SPAD meter can show
_SAMPLES_PER_TASK = 65536
_MAX_VISIBLE_FEATURES = 8


class SamplePredictions(NamedTuple):
    """The estimate, 90 % half-width and domain flag of each sample.

    All are NaN where there is no estimate. For a model with no interval, every half-width is NaN.
    """

    values: np.ndarray
    half_widths: np.ndarray
    outside_domain: np.ndarray  # 1 or 0


class Model:
    """A trained model with its card, ready to predict. Use `Model.load` to open one.

    Parameters
    ----------
    file : ModelFile
        The verified graph and card.
    engine : {"auto", "onnxruntime"}
        With "auto", tree ensembles, nearest neighbours and linear models run in compiled kernels, after their results
        have been checked against ONNX Runtime.
    providers : sequence of str
        The execution providers of ONNX Runtime.

    Attributes
    ----------
    card : Card
        The model's target, unit, inputs, domain and validation metrics.
    sha256 : str
        The hash of the model file.

    Examples
    --------
    >>> model = spadmap.Model.load("field.onnx")
    >>> model.card.target, model.card.unit
    ('spad', 'SPAD')
    """

    def __init__(self, file: ModelFile, engine: str = "auto", providers: Sequence[str] = (CPU_PROVIDER,)) -> None:
        self.file = file
        self.card = file.card
        self._engine_arguments = engine, tuple(providers)
        self._domain_test = DomainTest(self.card.domain, self.card.inputs)
        self._leverage = EllipsoidDistance(self.card.leverage, self.card.inputs)
        limits = [self.card.domain.estimates or (-np.inf, np.inf)]
        if self.card.unit.upper() == "SPAD":
            limits.append(METER_RANGE)
        self._valid_range = max(low for low, _ in limits), min(high for _, high in limits)
        self.sha256 = file.sha256
        reference = RuntimeEngine(file.graph, len(self.card.inputs.features), providers)
        self.engine = select_fastest_engine(file, reference, providers) if engine == "auto" else reference

    @classmethod
    def load(cls, path_or_name: PathInput, engine: str = "auto", providers: Sequence[str] = (CPU_PROVIDER,)) -> Model:
        """Load a model file or a starter model.

        Parameters
        ----------
        path_or_name : Path or str
            The path of a model file, or the name of a starter.
        engine : {"auto", "onnxruntime"}
            As for `Model`.
        providers : sequence of str
            The execution providers of ONNX Runtime.

        Returns
        -------
        Model
            The loaded model.

        Raises
        ------
        ModelError
            If the file is missing, damaged or of a newer format, or if its graph cannot be run.

        Examples
        --------
        >>> spadmap.Model.load("leaf-chlorophyll").card.subject
        'leaves'
        """
        file = read_model_file(resolve_model_path(fspath(path_or_name)))
        with prefix_errors(path_or_name):
            return cls(file, engine, providers)

    def save(self, out: PathInput, *, overwrite: bool = False) -> Path:
        """Write the model file, which the commands and a device can load.

        Parameters
        ----------
        out : path
            The ``.onnx`` file, which is returned.
        overwrite : bool
            Whether to replace an existing file.

        Examples
        --------
        >>> model = spadmap.Model.load("field.onnx")
        >>> spadmap.Model.load(model.save("copy.onnx")).sha256 == model.sha256
        True
        """
        path = Path(out)
        with OUTPUT_TRANSLATOR.translate_errors(path):
            check_suffix(path, ".onnx")
            check_output_paths([path], overwrite=overwrite)
        with stage_outputs(path.parent) as temp_directory:
            (temp_directory / path.name).write_bytes(self.file.graph.SerializeToString())
        return path

    def __reduce__(self) -> tuple[object, ...]:
        # A session of ONNX Runtime cannot be pickled or copied, as scikit-learn does with an estimator's parameters.
        return type(self), (self.file, *self._engine_arguments)

    def __repr__(self) -> str:
        card = self.card
        label = card.ranking_name if card.relative else f"{card.target} ({card.unit or 'no unit'})"
        return format_repr(self, label, card.provenance.method, f"sha256 {self.sha256[:12]}")

    def _repr_html_(self) -> str:
        properties = describe_model(self.card, self.engine.name, self.sha256)
        del properties["kind"]
        properties["features"] = format_list(self.card.inputs.names, _MAX_VISIBLE_FEATURES)
        return render_card(f"Model of {properties.pop('target')}", properties)

    @cached_property
    def is_linear(self) -> bool:
        """Whether the graph is one weighted sum of the features."""
        return LinearEngine.from_graph(self.file.graph) is not None

    @cached_property
    def typical_value(self) -> float:
        """The magnitude of the estimate at the centre of the domain. A ranking is given as a multiple of it."""
        domain = self.card.domain
        if domain.estimates:
            return abs(float(np.mean(domain.estimates))) or 1.0
        centre = np.mean([domain.low, domain.high], axis=0)[:, None]
        return abs(float(self.predict(centre)[0])) or 1.0

    def assess_applicability(self, conditions: InputConditions) -> Applicability:
        """Return whether the estimates have their unit under `conditions`, with any offset and extra uncertainty."""
        return assess_applicability(self.card, conditions, self.typical_value)

    def predict_flagged(self, table: np.ndarray, applicability: Applicability) -> tuple[np.ndarray, np.ndarray]:
        """Return the (values, flags) for a table of the card's inputs. `Estimator` then ranks the flagged samples."""
        values = self.engine.predict(self.card.inputs.fill_feature_rows(table))
        flags = self._domain_test.compute_outside_flags(table)
        self.apply_applicability(values, flags, applicability)
        return values, flags

    def apply_applicability(self, values: np.ndarray, flags: np.ndarray, applicability: Applicability) -> None:
        """Offset the graph's `values` or scale them to a ranking, and flag implausible ones, in place."""
        low, high = (-np.inf, np.inf) if applicability.ranking_reason else self._valid_range
        divisor = self.typical_value if applicability.ranking_reason else 1.0
        _postprocess_predictions(values, flags, offset=applicability.offset, low=low, high=high, divisor=divisor)

    def compute_half_widths(
        self, table: np.ndarray, values: np.ndarray, flags: np.ndarray, applicability: Applicability, paler_bound: float
    ) -> np.ndarray:
        """Return the 90 % half-widths. A flagged sample under `paler_bound` gets that of the bound itself."""
        interval = self.card.interval
        if applicability.ranking_reason or not interval:
            return np.full_like(values, np.nan)
        leverage = self._leverage(table) if interval.leverage else None
        is_paler = (values < paler_bound) & (flags == 1)
        if is_paler.any():
            values = np.where(is_paler, np.float32(paler_bound), values)
            if leverage is not None:
                leverage[is_paler] = 0
        return interval.compute_half_widths(values, leverage, applicability.drift, applicability.bias)

    def predict(self, features: np.ndarray, threads: int | None = None) -> np.ndarray:
        """Evaluate the model's graph, with no offset and no domain check.

        Parameters
        ----------
        features : ndarray
            (feature, sample), with the features in the order of ``card.inputs.names``.
        threads : int, optional
            The number of threads for large inputs.

        Returns
        -------
        ndarray
            The float32 estimate of each sample, in ``card.unit``; NaN if any of its features is not finite.

        Raises
        ------
        InputError
            If `features` has the wrong shape.

        Examples
        --------
        >>> model = spadmap.Model.load("mavic3m")
        >>> model.predict(np.ones((len(model.card.inputs.names), 5))).shape
        (5,)
        """
        if features.ndim != 2 or len(features) != len(self.card.inputs.features):
            raise InputError(f"expected ({len(self.card.inputs.features)} features, samples), found {features.shape}")
        blocks = np.array_split(features, range(_SAMPLES_PER_TASK, features.shape[1], _SAMPLES_PER_TASK), axis=1)
        return np.concatenate(list(map_threaded(self._predict_block, blocks, threads if len(blocks) > 1 else 1)))

    def predict_spectra(
        self,
        reflectance: ArrayLike | DataFrameLike,
        wavelengths: ArrayLike | None = None,
        *,
        camera: str | None = None,
        scale: float | None = None,
        light: Literal["panel", "sensor"] | None = None,
        leaves: bool | None = None,
        position: Sequence[float] | None = None,
        date: datetime.date | str | None = None,
    ) -> Predictions:
        """Predict the target from spectra or band means, as ``spadmap-train predict`` does from a table.

        The spectra are resampled to the model's bands, and the rules for units, intervals and flags are a map's.
        By default, `light`, `leaves`, `position` and `date` are what the attributes of `Scene.to_xarray` or of a
        sample table's pandas frame state for each sample.

        Parameters
        ----------
        reflectance : array or data frame of shape (sample, band)
            Fractions or percent, with NaN where missing. One spectrum may have the shape (band,).
        wavelengths : sequence of float or str, optional
            Each band's wavelength in nm or micrometres, or its name, in any order. By default, the column names of a
            data frame or the coordinate `wavelength` of a DataArray.
        camera : str, optional
            The camera that supplies the wavelengths of named bands.
        scale : float, optional
            The value that means a reflectance of 1. By default, fractions and percent are detected.
        light : {"panel", "sensor"}, optional
            Whether a panel or white reference calibrated the values, or a light sensor alone. If unstated, a panel.
        leaves : bool, optional
            Whether the samples are single leaves, as opposed to a canopy. If unstated, what the model is for.
        position : (float, float), optional
            The longitude and latitude of the samples, in degrees.
        date : date or str, optional
            The day of the samples. With `position`, it decides whether the model has its unit there, and its interval.

        Returns
        -------
        Predictions
            With the arrays `values`, `lower`, `upper` and `flags`. Check its `ranking` before you use the values.

        Raises
        ------
        SpadmapError
            If the shape, the scale or a wavelength is invalid, or if the model needs textures or other bands.

        Examples
        --------
        >>> samples = pd.read_csv("samples.csv")[["green", "red", "rededge", "nir"]]
        >>> model = spadmap.Model.load("field.onnx")
        >>> values, lower, upper, flags = model.predict_spectra(samples.to_numpy(), [560, 650, 730, 860])
        >>> bool((lower < values).all() and (values < upper).all())
        True
        """
        # The estimator behind these modules imports this one, and a map needs none of them.
        from edge_runtime.model.sample_record import SampleRecord
        from edge_runtime.model.samples import predict_samples
        from edge_runtime.model.spectra_conditions import match_conditions, parse_overrides, read_conditions
        from edge_runtime.model.spectra_input import get_row_labels, read_spectra
        from edge_runtime.sensors.radiometry.sample_scale import convert_to_fractions

        if self.card.inputs.texture_channels:
            raise BandError(
                f"the model needs the texture {self.card.inputs.texture_channels[0]}, which spectra do not have; "
                "map the image instead"
            )
        options = validate_model(InputOptions, {"camera": camera, "scale": scale})
        overrides = parse_overrides(light, leaves, position, date)
        record = SampleRecord.from_attributes(reflectance)
        translator = KeywordTranslator(InputOptions, bands="wavelengths=")
        with translator.translate_errors():
            bands, values = read_spectra(reflectance, wavelengths, options.camera, record.bands if record else ())
            fractions, diagnostics = convert_to_fractions(values, bands, options.scale)
            if record:
                conditions = match_conditions(record, reflectance, overrides, self.assess_applicability)
            else:
                conditions = read_conditions(reflectance, fractions.shape[1], overrides)
            result = predict_samples(self, bands, fractions, {}, conditions)
        translated_diagnostics = translator.translate_diagnostics([*diagnostics, *result.diagnostics])
        return replace(result, diagnostics=translated_diagnostics, index=get_row_labels(reflectance))

    def _predict_block(self, columns: np.ndarray) -> np.ndarray:
        columns = np.ascontiguousarray(columns, np.float32)
        estimates = self.engine.predict(columns)
        estimates[~(compute_finite_mask(columns) & np.isfinite(estimates))] = np.nan
        return estimates


@compile_kernel
def _postprocess_predictions(
    values: np.ndarray, flags: np.ndarray, offset: float, low: float, high: float, divisor: float
) -> None:
    """Add `offset`, flag the values outside `low` to `high`, and divide by `divisor`, all in place.

    If a sample's value or flag is not finite, both become NaN.
    """
    f32 = np.float32
    for i in range(len(values)):
        value = values[i] + f32(offset)
        is_defined = abs(value + flags[i]) < np.inf
        flag = f32(1) if (value < f32(low)) | (value > f32(high)) else flags[i]
        values[i], flags[i] = (value / f32(divisor), flag) if is_defined else (f32(np.nan), f32(np.nan))
