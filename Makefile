# Everything builds as you. What needs network namespaces or XDP runs through sudo.

export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin:/usr/sbin:/sbin

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
AS_ROOT := --config 'target."cfg(all())".runner = ["$(CURDIR)/scripts/as-root"]'
FUZZ_SECONDS := 10
SOAK_SECONDS := 600

.PHONY: install uninstall deb packages
.PHONY: help build demo check test bench soak hardware lint loom fuzz guests releases ecosystem
.NOTPARALLEL:

help: ## list these targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 10

build: ## build the rfx command and librfx.so
	@scripts/install-deps build
	cargo build --release

# Under sudo, cargo is not at hand, and what it built would be root's.
install: $(if $(SUDO_USER),,build) ## install under PREFIX (/usr/local): [LIBDIR=dir] [DESTDIR=dir]
	packaging/install

uninstall: ## remove what `make install` installed
	packaging/install --remove

deb: needs-deb build ## make a Debian package in target/debian
	packaging/deb $(TARGET_DIR)/debian

demo: needs-demo build ## show a completion that waits for the receiver's commit
	scripts/as-root $(TARGET_DIR)/release/rfx demo

check: needs-test lint build ## the quick loop: lint, and every test that boots no guest
	cargo test --workspace $(AS_ROOT) -- --skip guest::
	$(if $(RFX_TEST_CAPTURES),cargo test --workspace --test captures --test cm --test congestion --test connectx --test inspect $(AS_ROOT) -- --ignored)
	if printf '%s\n' 6.18 "$$(uname -r)" | sort --check=quiet --version-sort; then \
		cargo test --workspace --test steering $(AS_ROOT) -- --ignored; fi
	cargo test --manifest-path fuzz/Cargo.toml --target-dir $(TARGET_DIR)

test: check loom packages guests releases fuzz ## everything but `ecosystem`

bench: needs-bench $(if $(findstring guests,$(ONLY)),needs-guests) build ## measure rfx beside bare AF_XDP and TCP: [ONLY=a,b] [ROUNDS=n] [SHRINK=n] [AGAINST=dir]
	scripts/as-root $(TARGET_DIR)/release/bench $(addprefix --only ,$(ONLY)) \
		$(addprefix --rounds ,$(ROUNDS)) $(addprefix --shrink ,$(SHRINK)) \
		$(if $(AGAINST),--against '$(AGAINST)')

soak: needs-test build ## run checked traffic under loss, churn and signals for SOAK_SECONDS
	RFX_TEST_SOAK_SECONDS=$(SOAK_SECONDS) cargo test --workspace --test soak $(AS_ROOT) -- --nocapture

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

packages: needs-test needs-deb build ## test the Debian package and `cargo install --git`
	rm -rf $(TARGET_DIR)/interop/packages/deb
	packaging/deb $(TARGET_DIR)/interop/packages/deb
	scripts/install-from-git $(TARGET_DIR)/interop/packages/cargo
	cargo test --workspace --test packages $(AS_ROOT) -- --ignored

guests: needs-test needs-guests build ## test against Linux's rxe and NIC drivers in QEMU guests
	scripts/guest-image 6.1 $(TARGET_DIR)/interop/guest
	scripts/guest-image 6.12 $(TARGET_DIR)/interop/guest
	scripts/guest-image backports $(TARGET_DIR)/interop/guest
	cargo test --workspace --test peers --test drivers $(AS_ROOT) --no-run
	@# An emulated guest fills one core, so two run side by side.
	printf '%s\n' guest::drivers:: guest::6.1:: guest::6.12:: | \
		xargs -P2 -n1 cargo test --workspace --test peers --test drivers $(AS_ROOT) --

releases: needs-test build ## test under newer releases of rdma-core, if micromamba is there to fetch them
	cargo test --workspace --test programs $(AS_ROOT) -- releases:: \
		$$(command -v micromamba >/dev/null && echo --ignored)

ecosystem: needs-test needs-ecosystem build ## test Ceph, Mooncake and NIXL, which are fetched into target/
	cargo test --workspace --tests $(AS_ROOT) -- --ignored ecosystem::

fuzz: needs-build ## run each fuzz target for FUZZ_SECONDS
	fuzz/run $(FUZZ_SECONDS)

needs-%:
	@scripts/install-deps build $*
