TARGET := x86_64-unknown-linux-gnu
IMAGES := --package bulkhead-blk --package bulkhead-faulty --package bulkhead-fs --package bulkhead-net --package bulkhead-rng
FUZZ_SECONDS ?= 60
SOAK_TIME ?= 30m
MODEL_TIME ?= 30m
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bulkhead
export PATH := $(PATH):$(CACHE)/tools/bin:$(CACHE)/kubernetes/bin:$(CACHE)/actionlint/bin:$(CACHE)/s3/bin
# What cargo-fuzz would pass. No sanitizer, so that it builds on stable Rust.
COVERAGE := -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
	-Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
	-Cllvm-args=-sanitizer-coverage-trace-compares

.PHONY: demo test lint long-test container-test cloud-test model soak package bench fuzz

demo:
	scripts/install-deps demo
	cargo run --locked --release --package bulkhead -- demo

# The Debian 13 root is installed beside the build, since that mostly waits for downloads.
# Without --tests, the programs would be built with other features than the tests need, and so twice.
test: lint
	scripts/debian13 --install & cargo build --locked --workspace --bins --tests && wait $$!
	cargo test --locked --workspace

lint:
	scripts/install-deps test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features libfuzzer -- -D warnings
	cargo clippy --locked --profile image $(IMAGES) --features image --bins -- -D warnings
	shellcheck .ci/run scripts/* packaging/entrypoint packaging/debian/p*
	if command -v actionlint; then actionlint .github/workflows/*.yml; fi
	if command -v go; then cd e2e/grafana && test -z "$$(gofmt -l .)" && go vet; fi

long-test:
	BULKHEAD_LONG=1 $(MAKE) test

container-test:
	scripts/install-deps containers
	scripts/container-images $(CACHE)/containers
	cargo build --locked --workspace
	BULKHEAD_CONTAINER_IMAGES=$(CACHE)/containers cargo test --locked --workspace --test suite -- containers::

cloud-test:
	scripts/install-deps test
	test -f $(CACHE)/debian.qcow2 || scripts/debian-image $(CACHE)/debian.qcow2
	cargo build --locked --workspace
	BULKHEAD_CLOUD_IMAGE=$(CACHE)/debian.qcow2 cargo test --locked --workspace --test suite -- cloud::

model:
	scripts/install-deps test
	cargo build --locked --workspace
	BULKHEAD_MODEL_TIME=$(MODEL_TIME) cargo test --locked --workspace --test suite -- --nocapture model::

soak:
	scripts/install-deps demo
	cargo run --locked --release --package bulkhead -- chaos run --for $(SOAK_TIME) --output target/soak

package:
	scripts/install-deps package
	cargo build --locked --release --package bulkhead
	scripts/package target/release target

bench:
	scripts/install-deps bench
	scripts/debian13 --install
	test -f $(CACHE)/debian.qcow2 || scripts/debian-image $(CACHE)/debian.qcow2
	cargo build --locked --release --package bulkhead
	BULKHEAD_CLOUD_IMAGE=$(CACHE)/debian.qcow2 cargo bench --locked --no-fail-fast --package bulkhead-e2e --bench peers --bench domain --bench api

fuzz:
	scripts/install-deps test
	for target in image messages share switch virtqueue window; do \
		RUSTFLAGS="$(COVERAGE)" cargo run --locked --target $(TARGET) --package bulkhead-fuzz --features libfuzzer \
			--bin $$target -- -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=target/ || exit; \
	done
