VERSION := $(shell cat .python-version)
IS_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null
PYTHON ?= $(shell for python in python$(VERSION) python3 "$$(uv python find $(VERSION) 2>/dev/null)"; \
	do "$$python" $(IS_VERSION) && echo "$$python" && break; done)
BIN := .venv/bin
AARCH64_TESTS ?= tests/model/test_engines.py tests/model/test_network.py tests/features/test_texture.py \
	tests/sensors/test_captures.py::test_dji_capture_recovers_reflectance_at_any_attitude \
	tests/sensors/test_captures.py::test_micasense_light_sensor_calibration \
	tests/sensors/test_captures.py::test_bands_align_without_factory_angles \
	tests/sensors/test_cubes.py::test_masked_strips_equal_calibrated_values \
	tests/service/test_service.py::test_starter_models_map_inputs_and_zone_table_is_published

.PHONY: install demo test test-quick test-aarch64 docs lint fuzz bench bench-tiny models pins

install: .venv/installed

.venv/installed: pyproject.toml .python-version
	$(if $(PYTHON),,$(error Python $(VERSION) was not found. Get it with "uv python install $(VERSION)" or "pyenv install $(VERSION)"))
	$(BIN)/python $(IS_VERSION) || "$(PYTHON)" -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable ".[train,dev]"
	touch $@

demo: install
	$(BIN)/spadmap-train example season --out demo-output/season --overwrite
	$(BIN)/spadmap project add demo-output/orchard demo-output/season/*
	$(BIN)/spadmap project open demo-output/orchard

test: install
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4

test-quick: install
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 -m "not slow"

test-aarch64: install
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/python -m tests.support.aarch64 --quiet --numprocesses auto --maxprocesses 4 $(AARCH64_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select unspecified-encoding edge_runtime spadmap trainer
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/python -m tests.support.example_sources
	$(BIN)/mypy --strict --follow-imports silent --cache-dir .mypy_cache/strict build/examples
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m pip install --quiet --editable ".[docs]"
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/docs

fuzz: install
	$(BIN)/python -m pip install --quiet atheris
	for parser in envi tags tiff spectra formula samples readings; do \
		$(BIN)/python -m tests.support.fuzz $$parser -max_total_time=$(or $(FUZZ_SECONDS),120) || exit 1; done

models: install
	$(BIN)/python -m trainer.simulation.starters models

pins: install
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --upgrade --no-header --no-annotate --extra mavlink pyproject.toml -o firmware_configs/requirements.txt

# mealpy pins an old NumPy that it does not need, so it comes without its dependencies. A peer that fails is reported missing.
bench: install
	-$(BIN)/python -m pip install --quiet --editable ".[bench]"
	-$(BIN)/python -m pip install --quiet --no-deps mealpy==3.0.3 opfunu
	$(BIN)/python -m benchmarks $(BENCH)

bench-tiny:
	SPADMAP_BENCH_TINY=1 $(MAKE) bench
