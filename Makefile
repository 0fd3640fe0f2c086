VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := $(VENV)/.installed
PORT := 6006
MINGPT := $(BIN)/python -m mingpt

# Names the installation that a Python comes from, or prints nothing if it is too old.
IDENTIFY := -c 'import sys; v = sys.version_info[:2]; v < (3, 11) or print(v, sys.base_prefix)'
VENV_PYTHON := $(shell [ -e $(BIN)/activate ] && $(BIN)/python $(IDENTIFY) 2>/dev/null)
# macOS's own python3 is 3.9, and a newer one may be there under another name.
CANDIDATES := $(if $(VENV_PYTHON),$(BIN)/python) python3 python3.13 python3.12 python3.11 python3.14
PYTHON ?= $(shell for p in $(CANDIDATES); do [ "$$($$p $(IDENTIFY) 2>/dev/null)" ] && break; done; \
	echo $$p)
CHOSEN_PYTHON := $(shell $(PYTHON) $(IDENTIFY) 2>/dev/null)
# .installed remembers a TORCH that was asked for, so that a later `make` keeps it.
VENV_TORCH := $(shell cat $(VENV)/.installed 2>/dev/null)
TORCH ?= $(VENV_TORCH)

# Paths and prompts reach the command through the environment, unexpanded, so that quotes,
# spaces and dollar signs in them stay text. PROMPT is also a shell's own variable.
unexport CONFIG MODEL PROMPT
export MINGPT_CONFIG := $(value CONFIG)
export MINGPT_MODEL := $(value MODEL)
export MINGPT_PROMPT := $(if $(filter command,$(origin PROMPT)),$(value PROMPT))
WITH_CONFIG = $${MINGPT_CONFIG:+"$$MINGPT_CONFIG"}
WITH_MODEL = $${MINGPT_MODEL:+"$$MINGPT_MODEL"}
WITH_PROMPT = $${MINGPT_PROMPT:+"--prompt=$$MINGPT_PROMPT"}
# make takes `trainer.max_iters=5` for a variable of its own, so such words are handed on.
KEYS := $(filter data.% model.% optimizer.% trainer.% sample.% seed name out_dir,$(.VARIABLES))
OVERRIDES = $(foreach key,$(KEYS),$(if $(filter command,$(origin $(key))),\
	'$(key)=$(subst ','\'',$(value $(key)))'))

.PHONY: help setup train resume sample tensorboard test test-all lint bench

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

setup: $(READY) ## Create .venv and install everything (the other targets do so when needed)

# Another PYTHON or TORCH than last time sets .venv up again.
ifneq ($(CHOSEN_PYTHON) $(TORCH),$(VENV_PYTHON) $(VENV_TORCH))
.PHONY: $(READY)
endif

$(READY): pyproject.toml
	$(if $(CHOSEN_PYTHON),,$(error mingpt needs Python 3.11 or later. Install one, and if it is \
		not found, name it: make setup PYTHON=/path/to/python3.13))
	@rm -f $@
ifneq ($(CHOSEN_PYTHON),$(VENV_PYTHON))
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
else
	@$(BIN)/python -m ensurepip >/dev/null
endif
	$(BIN)/python -m pip install --quiet "$(or $(TORCH),torch==2.13.0)" --editable ".[dev]"
	@echo "$(TORCH)" > $@

train: $(READY) ## Train: CONFIG=configs/names.yaml ARGS="trainer.max_iters=500"
	@exec $(MINGPT) train $(WITH_CONFIG) $(OVERRIDES) $(ARGS)

resume: $(READY) ## Carry on with the newest run, or with MODEL=runs/names/1
	@exec $(MINGPT) resume $(WITH_MODEL) $(OVERRIDES) $(ARGS)

sample: $(READY) ## Write text: PROMPT="ROMEO:" MODEL=runs/shakespeare_char ARGS="--top-k 10"
	@exec $(MINGPT) sample $(WITH_MODEL) $(WITH_PROMPT) $(ARGS)

tensorboard: $(READY) ## Show the curves of all runs in the browser: PORT=6006
	@echo "The curves, without smoothing: http://localhost:$(PORT)/?smoothing=0"
	$(BIN)/tensorboard --logdir runs --port $(PORT) $(ARGS)

test: $(READY) ## Run the quick tests, which need no network
	$(BIN)/python -m pytest -n 2 -m "not hub and not slow" $(ARGS)
	@echo "Left to make test-all: real models, llama.cpp, torchrun, the browser, crashes, whole runs and the docs."

test-all: $(READY) ## Run every test: also real models, llama.cpp, torchrun, the browser and the docs
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(READY) ## Run ruff on all code and strict mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY) ## Time mingpt beside its peers: ARGS="--nanogpt PATH --mingpt PATH --makemore PATH"
	$(BIN)/python -m scripts.bench $(ARGS)
