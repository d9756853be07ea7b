# .venv holds the engine. .venv-scipion holds Scipion and the plugin, and no torch.
PYTHON ?= python3
CONDA := $(shell command -v micromamba || command -v conda)
ENGINE := .venv/.installed
SCIPION := .venv-scipion/.installed
SCIPION_NEW := .venv-scipion-new/.installed

.PHONY: all demo lint test test-fast test-slow
all: $(ENGINE) $(SCIPION)

$(ENGINE): pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[engine,dev]'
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

lint: $(ENGINE)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test: $(ENGINE) $(SCIPION) $(SCIPION_NEW)
	.venv/bin/python -m pytest tests/engine
	.venv-scipion/bin/python -m pytest tests/scipion
	.venv-scipion-new/bin/python -m pytest tests/scipion

test-fast: $(ENGINE) $(SCIPION)
	.venv/bin/python -m pytest tests/engine -m 'not long and not slow'
	.venv-scipion/bin/python -m pytest tests/scipion -m 'not long and not slow'

# Needs conda or micromamba, and Slurm and munge (Debian: slurmctld slurmd slurm-client munge).
test-slow: $(ENGINE) $(SCIPION)
	.venv-scipion/bin/python -m pytest tests/scipion -m slow
