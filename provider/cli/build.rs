//! `cargo install` installs only programs, so the command that it builds carries `librfx.so`.
//!
//! Stable cargo cannot hand one package's shared library to another, so a second cargo builds it.
//! In an ordinary build, the library lies beside the command, and this does nothing.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let out = PathBuf::from(variable("OUT_DIR"));
    let root = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../..");
    println!("cargo::rerun-if-changed=build.rs");

    let mut library = Vec::new();
    // Cargo marks the checkouts that it makes for `--git`.
    if cfg!(feature = "carry-library") || root.join(".cargo-ok").exists() {
        // The outer cargo has its own directory locked. One inside it is kept for the next time.
        let target =
            env::var_os("CARGO_TARGET_DIR").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let target = target.unwrap_or(out.clone()).join("carried");
        let (triple, profile) = (variable("TARGET"), variable("PROFILE"));
        let mut cargo = Command::new(variable("CARGO"));
        cargo.args(["build", "--locked", "--package", "rfx-verbs", "--target", &triple]);
        cargo.arg("--target-dir").arg(&target).args((profile == "release").then_some("--release"));
        cargo.env("CARGO_PROFILE_RELEASE_STRIP", "debuginfo").current_dir(&root);
        assert!(cargo.status().expect("cannot run cargo").success(), "cannot build librfx.so");
        library =
            fs::read(target.join(triple).join(profile).join("librfx.so")).expect("it was built");
        for sources in ["Cargo.lock", "provider", "wire", "xdp-prog"] {
            println!("cargo::rerun-if-changed={}", root.join(sources).display());
        }
    }
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    println!("cargo::rustc-env=CARRIED_HASH={:016x}", hasher.finish());
    fs::write(out.join("librfx.so"), library).expect("cannot write to OUT_DIR");
}
