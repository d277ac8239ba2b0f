PYTHON ?= python3
BIN := .venv/bin
JS := .tools/js/node_modules/.bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
export PATH := $(PATH):$(CURDIR)/.tools/redis/bin:$(CURDIR)/.tools/deploy/bin
# pip is told not to compile all that it installs, so Python must keep what it does compile.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-browser test-faults test-embed test-servers test-lowest test-deploy lint bench soak dashboard redis

demo: .venv/has-demo .venv/has-http redis
	@$(BIN)/tallybayes demo --http 0 $(ARGS)

test: .venv/has-test redis
	$(PYTEST) $(ARGS)

# The page, in the chromium on PATH.
test-browser: .venv/has-test .venv/has-browser redis
	$(PYTEST) tests/browser $(ARGS)

# Kills real processes and servers; Sentinel, Cluster, TLS and maxmemory; and the other slow tests.
test-faults: .venv/has-test redis
	$(PYTEST) -m faults $(ARGS)

# Downloads the default encoder, of 90 MB, from Hugging Face.
test-embed: .venv/has-test redis
	$(BIN)/pytest -q -m embed tests/features

# The scripts on the oldest Redis supported, and on Valkey.
test-servers: .venv/has-test .tools/redis7 .tools/valkey
	for server in redis7/bin/redis-server valkey/bin/valkey-server; do \
		TEST_REDIS_SERVER="$(CURDIR)/.tools/$$server" $(PYTEST) -k 'not fake' \
			tests/handlers tests/runtime tests/store \
			|| exit; \
	done

# The service, Cluster included, on the lowest versions that pyproject.toml allows. Those are too
# low for the first release's workers.
test-lowest: .tools/lowest/ready redis
	.tools/lowest/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal -m 'not deploy' \
		-k 'not first_release' $(addprefix tests/,client faults handlers http metrics runtime store) $(ARGS)

# Needs prometheus and promtool on PATH.
test-deploy: .venv/has-test .venv/has-deploy .tools/deploy redis
	$(PYTEST) -m deploy tests/deploy $(ARGS)

lint: .venv/has-test .venv/has-lint .tools/js/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(JS)/biome ci --error-on-warnings
	$(JS)/tsc

bench: .venv/has-bench redis
	$(BIN)/python -m bench $(ARGS)

soak: .venv/has-bench redis
	$(BIN)/python -m bench soak $(ARGS)

dashboard: .venv/has-deploy
	$(BIN)/python deploy/grafana/build_dashboard.py > deploy/grafana/dashboards/tallybayes.json

# Fresh passwords and tokens for compose.
deploy/.env:
	umask 077 && for name in REDIS_PASSWORD GRAFANA_PASSWORD HTTP_TOKEN HTTP_REVIEW_TOKEN HTTP_ADMIN_TOKEN; do \
		echo "$$name=$$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')"; \
	done > $@

redis:
	@sh scripts/get-redis

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The stem names extras, as in has-test or has-test,lint.
COMMA := ,
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt \
		-e '.[$*]'
	@touch $@ $(addprefix .venv/has-,$(subst $(COMMA), ,$*))

.tools/lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) scripts/lowest-versions > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile \
		-c $(@D)/constraints.txt -e '.[demo,http]' hypothesis jsonschema pandas pytest pytest-xdist
	@touch $@

.tools/js/ready: Makefile
	npm install --silent --no-save --no-package-lock --ignore-scripts --prefix $(@D) \
		typescript@7.1.2 @biomejs/biome@2.6.12
	@touch $@

.tools/redis7:
	sh scripts/conda-install $@ redis-server=7.0

.tools/valkey:
	sh scripts/conda-install $@ valkey-server

.tools/deploy:
	sh scripts/conda-install $@ docker-compose
