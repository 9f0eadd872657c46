"""The schema of recipes, and their loading. See docs/studies.md."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel, format_validation_error, validate_model
from edge_runtime.features.formula import parse_channel, parse_formula
from edge_runtime.features.indices import INDICES, get_index_formula
from edge_runtime.features.spectra import Smoothing
from edge_runtime.io.text import read_settings
from trainer.learners.catalogue import LEARNER_NAMES
from trainer.search.search_cv import SEARCH_METHODS
from trainer.selection.catalogue import SELECTORS

RECIPE_DIRECTORY = Path(__file__).parent
_MAX_FORMULA_NAME_LENGTH = 1000
BudgetName = Literal["quick", "standard", "paper"]
_SPECTRAL_FAMILIES = (
    "bands",
    "smoothed",
    "snv",
    "msc",
    "derivative",
    "log",
    "log-derivative",
    "ratios",
    "indices",
    "formulas",
)
_SEARCHED_FAMILIES = ("texture-indices", "optimal-2", "optimal-3", "optimal-2-derivative", "optimal-3-derivative")
FAMILY_NAMES = (*_SPECTRAL_FAMILIES, "textures", "starter", "best-index", *_SEARCHED_FAMILIES)


def _make_name_validator(category: str, *names: str, allow_multiple: bool = False) -> AfterValidator:
    """Return a validator that accepts one of `names`, or with `allow_multiple` several that are joined by ``+``."""

    def validate_name(text: str) -> str:
        parts = [part.strip().lower() for part in text.split("+" if allow_multiple else ",")]
        unknown_names = [part for part in parts if part not in names]
        if unknown_names or (len(parts) > 1 and not allow_multiple):
            invalid_name = unknown_names[0] if unknown_names else text
            raise ValueError(f"unknown {category} {invalid_name!r}; choose from {', '.join(names)}")
        return "+".join(parts)

    return AfterValidator(validate_name)


FamilyNames = Annotated[str, _make_name_validator("feature family", *FAMILY_NAMES, allow_multiple=True)]
SelectorName = Annotated[str, _make_name_validator("selector", "none", *SELECTORS)]
LearnerName = Annotated[str, _make_name_validator("learner", *LEARNER_NAMES)]
SearchName = Annotated[str, _make_name_validator("search", "none", *SEARCH_METHODS)]


class Budget(StrictModel):
    """Limits on a study's work. They are counts and never seconds, so that results do not depend on the machine.

    The defaults are the `standard` budget.
    """

    evaluations: int = Field(default=120, ge=1, le=1_000_000, description="per search")
    population: int = Field(default=10, ge=2, le=1000)
    max_bands: int = Field(default=301, ge=4, le=5000, description="a spectrum with more is smoothed and thinned")
    max_folds: int = Field(default=10, ge=2)
    max_inner_folds: int = Field(default=5, ge=2)
    learner_effort: float = Field(default=1, gt=0, le=10, description="scales the number of trees and epochs")
    selector_effort: float = Field(default=1, gt=0, le=10, description="scales the selectors' sampling")
    cars_runs: int = Field(default=50, ge=2, le=10_000, description="of CARS and sCARS")


BUDGETS = {
    "quick": Budget(
        evaluations=20,
        population=5,
        max_bands=61,
        max_folds=5,
        max_inner_folds=3,
        learner_effort=0.4,
        selector_effort=0.25,
    ),
    "standard": Budget(),
    "paper": Budget(evaluations=1000, population=50, max_bands=5000, max_folds=100, max_inner_folds=100),
}


class Validation(StrictModel):
    """The scheme of the outer splits, and the number of inner folds.

    Attributes
    ----------
    scheme : {"kfold", "random", "stratified", "spxy"}
        K-fold cross-validation, or a method that chooses a hold-out set.
    folds : int
        The number of outer folds, for "kfold".
    test_share : float
        The fraction that is held out, for the other schemes.
    inner_folds : int
        The number of folds that choose the model within each training set.
    repeats : int
        The number of times that the validation is run, each on other splits.
    """

    scheme: Literal["kfold", "random", "stratified", "spxy"] = "kfold"
    folds: int = Field(default=5, ge=2, le=100)
    test_share: float = Field(default=0.3, ge=0.05, le=0.5)
    inner_folds: int = Field(default=5, ge=2, le=100)
    repeats: int = Field(default=1, ge=1, le=100)


class Candidates(StrictModel):
    """A block of candidates: every combination of these lists.

    An omitted list inherits its value from the previous stage's winner.
    """

    features: tuple[FamilyNames, ...] = ()
    selectors: tuple[SelectorName, ...] = ()
    learners: tuple[LearnerName, ...] = ()
    searches: tuple[SearchName, ...] = ()


class Headline(StrictModel):
    """The model that a paper recommends. It is always run, and shown beside the winner."""

    features: FamilyNames
    selector: SelectorName = "none"
    learner: LearnerName
    search: SearchName = "none"


class Stage(StrictModel):
    """One stage of model selection, whose winner is passed to the next stage."""

    name: str
    candidates: tuple[Candidates, ...] = Field(min_length=1)


class Recipe(StrictModel):
    """The definition of a study: its features, validation, budgets and stages of candidates. See docs/studies.md.

    Attributes
    ----------
    indices : tuple of str
        The names of the built-in indices to use. The default is all of them.
    formulas : dict of str to str
        The user's own features, as formulas by name.
    outliers : bool
        Whether a one-class SVM removes outliers from the training rows.
    baselines : bool
        Whether the baselines may win. They are reported in either case.
    prefer : LearnerName or None
        A learner that wins unless another one is shown to be non-inferior.
    budget : dict
        Overrides of the fields of `Budget`, by budget name.
    stage : tuple of Stage
        The stages of model selection, in order.
    """

    name: str
    description: str = ""
    citation: str = ""
    headline: Headline | None = None
    indices: tuple[str, ...] = tuple(INDICES)
    formulas: dict[str, str] = Field(default_factory=dict)
    smoothing: Smoothing | None = None
    outliers: bool = False
    baselines: bool = True
    prefer: LearnerName | None = None
    validation: Validation = Validation()
    budget: dict[BudgetName, dict[str, float]] = Field(default_factory=dict)
    stage: tuple[Stage, ...] = Field(min_length=1)

    @field_validator("indices")
    @classmethod
    def _check_index_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if unknown_names := [name for name in names if not get_index_formula(name)]:
            raise ValueError(f"unknown index {unknown_names[0]!r}; put your own under [formulas]")
        return names

    @model_validator(mode="after")
    def _check_consistency(self) -> Recipe:
        for name, formula in self.formulas.items():
            parse_formula(formula)
            is_reserved = name != formula and (parse_channel(name) or get_index_formula(name))
            if not 0 < len(name) <= _MAX_FORMULA_NAME_LENGTH or is_reserved:
                raise ValueError(f"the formula {formula!r} needs a name that is no band's, texture's or index's")
        if not all(block.features and block.learners for block in self.stage[0].candidates):
            raise ValueError("the first stage's candidates must list features and learners")
        stage_names = [stage.name for stage in self.stage]
        if len(set(stage_names)) < len(stage_names):
            raise ValueError(f"two stages have one name; expected distinct names, got {stage_names}")
        for name in self.budget:
            try:
                self.get_budget(name)
            except ValidationError as error:
                raise ValueError(f"budget.{name}.{format_validation_error(error)}") from None
        return self

    def get_budget(self, name: BudgetName) -> Budget:
        """Return the built-in budget `name`, with this recipe's overrides."""
        return Budget.model_validate(BUDGETS[name].model_dump() | self.budget.get(name, {}))


def resolve_recipe_path(name: str) -> Path:
    """Return the path of the built-in recipe `name`, or else `name` as a path. Raise `InputError` if it is no file."""
    built_in_paths = {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.toml"))}
    path = built_in_paths.get(name.lower(), Path(name))
    if not path.is_file():
        raise InputError(f"no recipe {name!r}; give a TOML file or one of {', '.join(built_in_paths)}")
    return path


def load_recipe(
    name: str,
    learners: tuple[str, ...] = (),
    formulas: dict[str, str] | None = None,
    validation: dict[str, Any] | None = None,
    scatter: str | None = None,
) -> Recipe:
    """Read a recipe, and apply the command line's overrides.

    Parameters
    ----------
    name : str
        The name of a built-in recipe, or the path of a TOML file.
    learners : tuple of str, optional
        Replace the learners of every block that lists any. This disables the baseline candidates, and the headline
        model unless its learner is included.
    formulas : dict of str to str, optional
        Additional features, as formulas by name.
    validation : dict, optional
        Fields of `Validation` to override.
    scatter : {"snv", "msc"}, optional
        The scatter-corrected family that replaces ``bands`` and ``smoothed``.

    Returns
    -------
    Recipe

    Raises
    ------
    InputError
        If the recipe is missing or invalid.
    """
    fields = read_settings(resolve_recipe_path(name), Recipe).model_dump()
    fields["formulas"] |= formulas or {}
    fields["validation"] |= validation or {}
    if learners:
        fields["baselines"] = False
    for stage in fields["stage"]:
        for block in stage["candidates"]:
            if learners and block["learners"]:
                block["learners"] = learners
            block["features"] = [_apply_scatter_option(names, scatter) for names in block["features"]]
    if headline := fields["headline"]:
        if learners and headline["learner"] not in learners:
            fields["headline"] = None
        else:
            headline["features"] = _apply_scatter_option(headline["features"], scatter)
    return validate_model(Recipe, fields)


def _apply_scatter_option(families: str, scatter: str | None) -> str:
    return "+".join(scatter if scatter and name in ("bands", "smoothed") else name for name in families.split("+"))
