# Everything builds as you. What needs network namespaces or XDP runs through sudo.

export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin:/usr/sbin:/sbin

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
AS_ROOT := --config 'target."cfg(all())".runner = ["$(CURDIR)/scripts/as-root"]'
FUZZ_SECONDS := 10

.PHONY: help build demo check test bench hardware lint loom fuzz guests releases
.NOTPARALLEL:

help: ## list these targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 10

build: ## build the rfx command and librfx.so
	@scripts/install-deps build
	cargo build --release

demo: needs-demo build ## show a completion that waits for the receiver's commit
	scripts/as-root $(TARGET_DIR)/release/rfx demo

check: needs-test lint build ## the quick loop: lint, and every test that boots no guest
	cargo test --workspace $(AS_ROOT) -- --skip guest::
	$(if $(RFX_TEST_CAPTURES),cargo test --workspace --test captures --test cm --test connectx $(AS_ROOT) -- --ignored)
	cargo test --manifest-path fuzz/Cargo.toml --target-dir $(TARGET_DIR)

test: check loom guests releases fuzz ## everything

bench: needs-bench build ## measure rfx beside bare AF_XDP
	cargo run --release -p rfx-interop --bin bench $(AS_ROOT)

# ssh runs as you, so that it finds your keys and settings.
hardware: needs-hardware build ## run the interop cases against PEER=[user@]host ADDRESS=ip IFACE=if
	$(if $(and $(PEER),$(ADDRESS),$(IFACE)),,$(error set PEER, ADDRESS and IFACE: see docs/interop.md))
	cargo run -p rfx-interop --bin hardware $(AS_ROOT) -- \
		--iface $(IFACE) $(addprefix --address ,$(ADDRESS)) $(if $(ONLY),--only '$(ONLY)') \
		-- runuser -u $$(id -un) -- ssh $(PEER)

lint: needs-test ## check the Rust, C and shell sources
	scripts/lint

loom: needs-build ## model-check the hand-offs between threads
	RUSTFLAGS="--cfg loom" cargo test -p rfx-rnic --lib --target-dir $(TARGET_DIR)/loom loom

guests: needs-test needs-guests build ## test against Linux's rxe in QEMU guests
	scripts/guest-image 6.1 $(TARGET_DIR)/interop/guest
	scripts/guest-image 6.12 $(TARGET_DIR)/interop/guest
	cargo test --workspace --test peers $(AS_ROOT) --no-run
	@# An emulated guest fills one core, so the two run side by side.
	printf '%s\n' guest::6.1:: guest::6.12:: | \
		xargs -P2 -n1 cargo test --workspace --test peers $(AS_ROOT) --

releases: needs-test build ## test under newer releases of rdma-core, if micromamba is there to fetch them
	cargo test --workspace --test programs $(AS_ROOT) -- releases:: \
		$$(command -v micromamba >/dev/null && echo --ignored)

fuzz: needs-build ## run each fuzz target for FUZZ_SECONDS
	fuzz/run $(FUZZ_SECONDS)

needs-%:
	@scripts/install-deps build $*
