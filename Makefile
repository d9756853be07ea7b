# .venv holds the engine. .venv-scipion holds Scipion and the plugin, and no torch.
PYTHON ?= python3
CONDA := $(shell command -v micromamba || command -v conda)
ENGINE := .venv/.installed
SCIPION := .venv-scipion/.installed
SCIPION_NEW := .venv-scipion-new/.installed

.PHONY: all demo generated lint test test-fast test-slow test-engine test-scipion test-scipion-new
all: $(ENGINE) $(SCIPION)

$(ENGINE): pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[engine,dev,cluster]'
	touch $@

# Scipion's own Python is 3.8. Without conda, the system's stands in for it.
.venv-scipion/bin/python:
ifdef CONDA
	$(CONDA) create --quiet --yes --prefix '$(CURDIR)/.venv-scipion' --override-channels \
		--channel conda-forge python=3.8 pip
else
	$(PYTHON) -m venv .venv-scipion
endif

# The newest Python that Scipion supports.
.venv-scipion-new/bin/python:
	if $(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' || test -z '$(CONDA)'; \
	then $(PYTHON) -m venv .venv-scipion-new; \
	else $(CONDA) create --quiet --yes --prefix '$(CURDIR)/.venv-scipion-new' --override-channels \
		--channel conda-forge python=3.11 pip; fi

$(SCIPION) $(SCIPION_NEW): %/.installed: pyproject.toml | %/bin/python
	$*/bin/python -m pip install --quiet --editable '.[scipion]' scipion-app pytest pytest-timeout
	touch $@

demo: $(ENGINE)
	.venv/bin/emrestore demo --output demo --overwrite

generated: $(ENGINE) $(SCIPION)
	.venv/bin/python docs/write_reference.py
	.venv/bin/python tests/engine/frozen_files.py
	.venv-scipion/bin/python tests/scipion/frozen.py

lint: $(ENGINE)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The suites run side by side, since small tensors make poor use of a second thread. Each prints
# when it ends.
SUITES = OMP_NUM_THREADS=1 $(MAKE) --no-print-directory --jobs --keep-going $(SYNC)
SYNC := $(if $(filter output-sync,$(.FEATURES)),--output-sync)
MARKS := not slow

test: $(ENGINE) $(SCIPION) $(SCIPION_NEW)
	+$(SUITES) test-engine test-scipion test-scipion-new

test-fast: $(ENGINE) $(SCIPION)
	+$(SUITES) test-engine test-scipion MARKS='not long and not slow'

# Needs conda or micromamba, and Slurm and munge (Debian: slurmctld slurmd slurm-client munge).
test-slow: $(ENGINE) $(SCIPION)
	+$(SUITES) test-engine test-scipion MARKS=slow

test-engine: $(ENGINE)
	.venv/bin/python -m pytest tests/engine -m '$(MARKS)'

test-scipion: $(SCIPION)
	.venv-scipion/bin/python -m pytest tests/scipion -m '$(MARKS)'

test-scipion-new: $(SCIPION_NEW)
	.venv-scipion-new/bin/python -m pytest tests/scipion -m '$(MARKS)'
