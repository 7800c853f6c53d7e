//! Debian packages that are unpacked under `target/`, because installing them would change the machine.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::{Run, for_nobody, scratch_dir, workspace_dir};

/// The files of some packages.
#[derive(Debug)]
pub struct Unpacked(PathBuf);

impl Unpacked {
    /// Fetches `packages` on first use.
    #[track_caller]
    pub fn new(packages: &[&str]) -> Self {
        let root = scratch_dir("debian").join(packages[0]);
        let mut unpack = Command::new(workspace_dir().join("scripts/unpack"));
        unpack.arg(&root).args(packages).start().patience(Duration::from_secs(900)).succeed();
        Self(root)
    }

    /// The same files, as nobody's programs find them.
    #[must_use]
    pub fn for_nobody(&self) -> Self {
        Self(for_nobody(&self.0))
    }

    /// Where the file lies that would be installed as `/path`.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path)
    }

    /// The directory of its shared libraries.
    pub fn libraries(&self) -> PathBuf {
        self.path(format!("usr/lib/{ARCH}-linux-gnu"))
    }

    /// The value of `LD_LIBRARY_PATH` that its programs need.
    pub fn library_path(&self) -> String {
        let older = self.path(format!("lib/{ARCH}-linux-gnu"));
        format!("{}:{}", self.libraries().display(), older.display())
    }
}
