PYTHON ?= python3
SEEDS ?= 0
PYTEST = .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
FLOWERS = .venv/bin/python train_ssr2.py --preset clip --dataset flowers
IS_RECENT = import sys; sys.version_info >= (3, 11) or sys.exit("error: this needs Python 3.11 or later: give one, as in make PYTHON=python3.12")

.PHONY: install test test-slow demo reproduce lint

install: .venv/installed

test: .venv/installed
	$(PYTEST) -m "not slow"

test-slow: .venv/installed
	$(PYTEST) -m slow

demo: .venv/installed
	.venv/bin/python train_ssr2.py --preset small --dataset digits

reproduce: .venv/installed
	for seed in $(SEEDS); do \
	  $(FLOWERS) --seed $$seed --name ssr2-clusters $(FLAGS) || exit; \
	  $(FLOWERS) --seed $$seed --name ssr2-released --start random --epochs 200 $(FLAGS) || exit; \
	done
	.venv/bin/python eval.py runs/ssr2-released-flowers-seed* runs/ssr2-clusters-flowers-seed* --columns all,old,new,retriever_baseline.all

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# Later releases of playwright cannot drive Firefox ESR.
.venv/installed: requirements.txt
	@test -x .venv/bin/pip && .venv/bin/python -c '$(IS_RECENT)' 2>/dev/null || \
	  { $(PYTHON) -c '$(IS_RECENT)' && $(PYTHON) -m venv --clear .venv; }
	.venv/bin/pip install $(PIP_FLAGS) -r requirements.txt editables hatchling hypothesis mypy open_clip_torch peft playwright==1.64.1 pytest pytest-xdist ruff tensorboard
	touch $@
