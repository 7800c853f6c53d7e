//! The directory that records go to, and the cap on it.
//!
//! Any number of processes share it with no lock, which a stopped one could hold for ever: each
//! adds its files under new names, and then removes the oldest of what it finds.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, PathBuf};
use std::{env, iter};

use rfx_link::Private;
use rfx_link::descriptors::briefly;

use super::record::Record;
use crate::sys;

/// How many records of one cause are kept. A flood of one then leaves the rare ones alone.
const KEPT: usize = 256;

/// Where a device leaves a record of each failure.
///
/// ```
/// # use rfx_rnic::*;
/// let mut config = Config::default();
/// config.records = Records::In("/var/log/my-service/rfx".into());
/// ```
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Records {
    /// Where `RFX_RECORDS` says. Without that, in `/var/log/rfx` for root, and for other users in
    /// `$XDG_STATE_HOME/rfx` or `~/.local/state/rfx`.
    #[default]
    Auto,
    /// In this directory, which is made when the first record is.
    In(PathBuf),
    /// Nowhere.
    Off,
}

impl Records {
    /// The directory that this stands for in the calling process, if any.
    pub fn directory(&self) -> Option<PathBuf> {
        // Whoever starts a setuid program must not choose where it writes.
        let variable = |name| {
            let value = env::var_os(name).filter(|value| !value.is_empty() && !sys::is_setuid());
            value.map(PathBuf::from)
        };
        let directory = match (self, variable("RFX_RECORDS")) {
            (Self::Off, _) => return None,
            (Self::In(directory), _) => directory.clone(),
            (Self::Auto, Some(word)) if word.as_os_str() == "off" => return None,
            (Self::Auto, Some(directory)) => directory,
            (Self::Auto, None) if rustix::process::geteuid().is_root() => "/var/log/rfx".into(),
            (Self::Auto, None) => variable("XDG_STATE_HOME")
                .filter(|state| state.is_absolute())
                .or_else(|| Some(variable("HOME")?.join(".local/state")))?
                .join("rfx"),
        };
        // The program may change its own directory later.
        path::absolute(directory).ok()
    }
}

#[derive(Debug)]
pub(super) struct Archive(pub PathBuf);

impl Archive {
    pub fn add(&self, record: &Record) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        let time = record.time.replace(['-', ':'], "");
        let path = self.0.join(format!("rfx-{time}-{}-{}.json", record.cause, record.id));
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let create = || File::options().write(true).create_new(true).mode(0o600).open(&path);
        (&*Private::open(create)?).write_all(&line).inspect_err(|_| _ = fs::remove_file(&path))
    }

    /// Removes the oldest records of each cause that has too many, and no other file.
    pub fn prune(&self) {
        let mut names: Vec<_> = briefly(|| {
            let entries = fs::read_dir(&self.0).into_iter().flatten().map_while(Result::ok);
            entries.flat_map(|entry| entry.file_name().into_string()).collect()
        });
        names.sort_unstable_by(|a, b| b.cmp(a));
        let mut counts = HashMap::new();
        for name in &names {
            let Some(cause) = cause_in(name) else { continue };
            if *counts.entry(cause).and_modify(|count| *count += 1).or_insert(1) > KEPT {
                // Another process may be ahead of us.
                let _ = fs::remove_file(self.0.join(name));
            }
        }
    }
}

/// The cause, if this is a name that [`Archive::add`] gives.
fn cause_in(name: &str) -> Option<&str> {
    const TIME: &str = "00000000T000000.000000Z";
    let (time, rest) = name.strip_prefix("rfx-")?.strip_suffix(".json")?.split_once('-')?;
    let (cause, id) = rest.split_once('-')?;
    let fits = |(is, wanted): (u8, u8)| is == wanted || is.is_ascii_digit() && wanted == b'0';
    let ours = time.len() == TIME.len() && iter::zip(time.bytes(), TIME.bytes()).all(fits);
    (ours && id.len() == 16).then_some(cause)
}
