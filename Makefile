# `make` builds target/release/kern-train. On Linux it fetches nvcc into target/ if need be; NVCC=PATH chooses another.

CARGO := scripts/with-nvcc cargo

.PHONY: build install quickstart test bench lint

build:
	$(CARGO) build --release

install:
	$(CARGO) install --locked --path .

quickstart: build
	$(or $(CARGO_TARGET_DIR),target)/release/kern-train --recipe quickstart

test:
	$(CARGO) test --release

bench:
	$(CARGO) bench

lint:
	scripts/with-nvcc scripts/lint
