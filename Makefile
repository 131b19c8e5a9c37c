# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin

# Our dependencies pull in two builds of OpenCV under one name. Keep the one without libGL.
define install
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '$(1)'
	$(BIN)/pip uninstall --quiet --yes opencv-python
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@
endef

.PHONY: install demo test lint check-wheel

install: .venv/installed

demo: .venv/installed
	$(BIN)/yolov8-uq demo

test: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel:
	$(PYTHON) tests/check_wheel.py

.venv/installed: setup.cfg
	$(call install,.)

.venv/installed-for-tests: setup.cfg
	$(call install,.[test])
	touch .venv/installed
