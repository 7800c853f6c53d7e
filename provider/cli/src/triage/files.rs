//! Every record under some directories, and every file there that is not one.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::Serialize;

use super::record::{self, Record};
use crate::words::tame;

const LARGEST_FILE: u64 = 256 << 20;

#[derive(Debug, Serialize)]
pub struct Damage {
    pub file: String,
    pub problem: String,
}

#[derive(Debug, Default)]
pub struct Haul {
    pub records: Vec<Record>,
    pub damaged: Vec<Damage>,
    /// Further copies of a record, as when a host was collected from twice.
    pub duplicates: usize,
    ids: HashSet<String>,
    /// Device and inode, so that links lead nowhere twice.
    visited: HashSet<(u64, u64)>,
}

impl Haul {
    pub fn of(paths: &[PathBuf]) -> Self {
        let (mut haul, mut waiting) = (Self::default(), paths.to_vec());
        while let Some(path) = waiting.pop() {
            if let Err(error) = haul.visit(&path, &mut waiting) {
                haul.note(&path, error.to_string());
            }
        }
        haul.damaged.sort_by(|a, b| a.file.cmp(&b.file));
        haul
    }

    fn visit(&mut self, path: &Path, waiting: &mut Vec<PathBuf>) -> io::Result<()> {
        let facts = fs::metadata(path)?;
        if !self.visited.insert((facts.dev(), facts.ino())) {
            return Ok(());
        }
        if facts.is_dir() {
            return fs::read_dir(path)?.try_for_each(|entry| entry.map(|e| waiting.push(e.path())));
        }
        if !facts.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        if facts.len() > LARGEST_FILE {
            return Err(io::Error::other("larger than 256 MiB; if it holds records, split it"));
        }
        // It may have become a FIFO since we looked.
        let flags = OFlags::NONBLOCK.bits().cast_signed();
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        let mut bytes = Vec::with_capacity(facts.len() as usize);
        file.take(facts.len()).read_to_end(&mut bytes)?;
        record::parse(&bytes, |outcome| match outcome {
            Ok(record) => self.keep(record),
            Err(problem) => self.note(path, problem),
        });
        Ok(())
    }

    fn keep(&mut self, mut record: Record) {
        if record.id.take().is_none_or(|id| self.ids.insert(id)) {
            self.records.push(record);
        } else {
            self.duplicates += 1;
        }
    }

    fn note(&mut self, path: &Path, problem: String) {
        self.damaged.push(Damage { file: tame(&path.to_string_lossy()), problem });
    }
}
