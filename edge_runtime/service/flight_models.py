"""Gives each flight one model, and changes it when a better one is held."""

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import InputError, SpadmapError
from edge_runtime.core.scene import Scene
from edge_runtime.mapping.plan import MapPlan, plan_map
from edge_runtime.service.directory_watcher import Job
from edge_runtime.service.flight_log import Flight, FlightLog, FlightSetup, Source, SourceDetails, get_track
from edge_runtime.service.model_selection import Grade, grade_model
from edge_runtime.service.models import SHORT_HASH_LENGTH, ModelSet, describe_band_mismatch
from edge_runtime.service.profile import Profile


class FlightModels:
    """Plans each input's map with its flight's model, and records the input in `flight_log`."""

    def __init__(self, models: ModelSet, flight_log: FlightLog, profile: Profile, errors: ErrorRegistry) -> None:
        self._models = models
        self._flight_log = flight_log
        self._options = profile.map
        self._panel_reflectance = profile.input.panel_reflectance
        self._errors = errors

    def plan_new_input(self, job: Job, scene: Scene) -> tuple[MapPlan, str]:
        """Return the plan for `scene`, and its model's key. A flight's first input selects the flight's model."""
        flight_log = self._flight_log
        details = SourceDetails.from_scene(job, scene)
        setup = FlightSetup.from_scene(scene, is_raw=details.is_raw)
        self._models.record_bands(setup.bands)
        flight = flight_log.find_flight(job.key, details, setup.bands)
        if flight and self._models.is_held(flight.model_key):
            # The flight's earlier model serves only if the one that is to replace it fails.
            earlier_keys = filter(self._models.is_held, flight_log.count_sources_by_model(flight.number))
            plan, model_key = self._plan_first_suitable(scene, list(dict.fromkeys([flight.model_key, *earlier_keys])))
        else:
            self._errors.clear_error("model fallback")
            track = get_track([*(flight_log.list_details(flight.number) if flight else ()), details])
            plan, model_key = self._plan_first_suitable(scene, self._models.rank_keys(track, setup.conditions))
            if flight:
                flight_log.set_flight_model(flight.number, model_key, self._grade(model_key, flight.setup))
        number = flight.number if flight else flight_log.add_flight(setup, model_key, self._grade(model_key, setup))
        flight_log.put_source(job, number, details)
        return plan, model_key

    def plan_stale_input(self, job: Job, scene: Scene, source: Source, model_key: str) -> MapPlan:
        """Return the plan for mapping `source` again. Raise InputError if the new map would lack what the old had."""
        details = SourceDetails.from_scene(job, scene)
        if source.details.is_calibrated and not details.is_calibrated:
            raise InputError("its panel shot is no longer on the device")
        if source.details.is_georeferenced and not details.is_georeferenced:
            raise InputError("it can no longer be georeferenced")
        plan = plan_map(scene, self._models.get_model(model_key), self._options)
        if details.is_calibrated and not source.details.is_calibrated:  # a panel shot has come since
            setup = FlightSetup.from_scene(scene, is_raw=details.is_raw)
            self._flight_log.set_flight_setup(source.flight_number, setup, self._grade(model_key, setup))
        self._flight_log.update_details(source.key, details)
        return plan

    def _plan_first_suitable(self, scene: Scene, model_keys: list[str]) -> tuple[MapPlan, str]:
        """Return the plan and the key of the first model that can map `scene`, or raise the first model's error."""
        errors: list[SpadmapError | OSError] = []
        for model_key in model_keys:
            try:
                plan = plan_map(scene, self._models.get_model(model_key), self._options)
            except (SpadmapError, OSError) as error:
                errors.append(error)
                continue
            if errors:
                name = model_keys[0][:SHORT_HASH_LENGTH]
                self._errors.report_error("model fallback", f"an earlier model stood in for {name}: {errors[0]}")
            self._models.mark_working(model_key)
            return plan, model_key
        raise errors[0]

    def update_flight_models(self) -> None:
        """Select each flight's model again, by its whole track.

        A flight never changes to a model of a lower grade, unless its own was rolled back.
        """
        self._errors.clear_error("model fallback")
        for flight in self._flight_log.list_flights():
            model_key = self._select_model(flight)
            if model_key is None or model_key == flight.model_key:
                continue
            grade = self._grade(model_key, flight.setup)
            if grade >= flight.grade or flight.model_key in self._models.store.index.withdrawn:
                self._flight_log.set_flight_model(flight.number, model_key, grade)

    def _select_model(self, flight: Flight) -> str | None:
        track = get_track(self._flight_log.list_details(flight.number)) if self._models.deployed_cards else []
        for model_key in self._models.rank_keys(track, flight.setup.apply_panel_option(self._panel_reflectance)):
            card = self._models.get_card(model_key)
            has_bands = not (card and describe_band_mismatch(card, [flight.setup.bands]))
            if has_bands and self._grade(model_key, flight.setup) != Grade.UNUSABLE:
                return model_key
        return None

    def _grade(self, model_key: str, setup: FlightSetup) -> Grade:
        card = self._models.get_card(model_key)
        return grade_model(card, setup.apply_panel_option(self._panel_reflectance)) if card else Grade.RANKING
