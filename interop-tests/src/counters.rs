//! What programs under `rfx run` have counted.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::scratch_dir;

/// A device's counters, by name.
pub type Counters = HashMap<String, u64>;

/// A file for `RFX_COUNTERS`.
#[derive(Debug)]
pub struct CounterFile(PathBuf);

impl CounterFile {
    /// An empty file. `side` tells it from the others that this process has at the same time.
    pub fn new(side: &str) -> Self {
        let path = scratch_dir("counters").join(format!("{}-{side}.json", std::process::id()));
        fs::write(&path, "").expect("cannot make a file for counters");
        Self(path)
    }

    /// As [`Self::new`], in a place where every user can write to it.
    pub fn for_anyone(side: &str) -> Self {
        // In a sticky directory, the kernel may refuse to open another user's file for appending.
        let directory = std::env::temp_dir().join("rfx-test-counters");
        fs::create_dir_all(&directory).expect("cannot make a directory for counters");
        let path = directory.join(format!("{}-{side}.json", std::process::id()));
        fs::write(&path, "").expect("cannot make a file for counters");
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
        Self(path)
    }

    /// The value for `RFX_COUNTERS`.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The sums over each time that a device was opened.
    pub fn totals(self) -> Counters {
        let mut totals = Counters::new();
        for line in fs::read_to_string(&self.0).unwrap().lines() {
            let record: HashMap<String, serde_json::Value> = serde_json::from_str(line).unwrap();
            for (name, value) in record.into_iter().filter(|(name, _)| !name.starts_with("link")) {
                *totals.entry(name).or_default() += value.as_u64().unwrap();
            }
        }
        fs::remove_file(&self.0).unwrap();
        totals
    }
}
