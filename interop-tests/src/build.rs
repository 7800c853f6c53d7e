//! Where the product is, and C programs built to test it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use crate::Run;

/// The top of the source tree.
pub fn workspace_dir() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is inside the workspace")
}

/// Where Cargo puts what it builds.
pub fn target_dir() -> PathBuf {
    workspace_dir().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Where `cargo build --release` puts its products, unless `RFX_TEST_PRODUCTS` names another place.
pub fn release_dir() -> PathBuf {
    let other = env::var_os("RFX_TEST_PRODUCTS");
    other.map_or_else(|| target_dir().join("release"), |other| workspace_dir().join(other))
}

/// The `rfx` command.
pub fn rfx_binary() -> PathBuf {
    product("rfx")
}

/// The provider library.
pub fn librfx() -> PathBuf {
    product("librfx.so")
}

fn product(name: &str) -> PathBuf {
    let path = release_dir().join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --release`", path.display());
    path
}

/// A directory under `target/` for what tests build, cache and record.
pub fn scratch_dir(name: &str) -> PathBuf {
    let path = target_dir().join("interop").join(name);
    fs::create_dir_all(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    path
}

/// A C program, built against libibverbs with warnings as errors.
#[derive(Debug)]
pub struct CProgram {
    name: String,
    compiler: &'static str,
    sources: Vec<PathBuf>,
    flags: Vec<OsString>,
}

impl CProgram {
    /// The program `name`, from `sources` relative to the top of the source tree.
    pub fn new(name: &str, sources: &[&str]) -> Self {
        let sources = sources.iter().map(|source| workspace_dir().join(source)).collect();
        Self { name: name.to_owned(), compiler: "cc", sources, flags: Vec::new() }
    }

    /// Uses this compiler in place of `cc`.
    #[must_use]
    pub fn compiler(self, compiler: &'static str) -> Self {
        Self { compiler, ..self }
    }

    /// Adds a compiler or linker flag.
    #[must_use]
    pub fn flag(mut self, flag: impl Into<OsString>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Makes `<infiniband/rfxdv.h>` available, and links `librfx.so`.
    #[must_use]
    pub fn with_rfxdv(self) -> Self {
        let library = librfx();
        let directory = library.parent().expect("a file has a parent").display();
        self.flag("-I")
            .flag(workspace_dir().join("provider/verbs/include"))
            .flag(format!("-L{directory}"))
            .flag(format!("-Wl,-rpath,{directory}"))
            .flag("-lrfx")
    }

    /// Compiles the program, once in each test process, and returns its path.
    #[track_caller]
    pub fn build(self) -> PathBuf {
        static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
        let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let program = scratch_dir("bin").join(&self.name);
        if !built.contains(&program) {
            // Renamed into place, because another test process may be running the old one.
            let fresh = program.with_extension(std::process::id().to_string());
            Command::new(self.compiler)
                .args(["-std=gnu11", "-O2", "-g", "-pthread", "-Wall", "-Wextra", "-Werror", "-o"])
                .arg(&fresh)
                .args(&self.sources)
                .args(&self.flags)
                .arg("-libverbs")
                .run();
            fs::rename(&fresh, &program).expect("cannot move the program into place");
            built.push(program.clone());
        }
        program
    }
}
