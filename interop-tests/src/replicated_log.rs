//! The replicated log example: its programs, their input, and an audit of what they did.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use crate::{CProgram, scratch_dir};

/// The example's directory, from the top of the source tree.
pub const SOURCES: &str = "provider/verbs/examples/replicated-log";
/// The TCP port that replicas listen on.
pub const PORT: u16 = 18517;

/// The sender, built without rfx's header or library.
pub fn sender() -> PathBuf {
    let [main, link] = ["sender.c", "link.c"].map(|name| format!("{SOURCES}/{name}"));
    CProgram::new("log-sender", &[&main, &link]).flag("-lz").build()
}

/// The replica.
pub fn replica() -> PathBuf {
    replica_from("log-replica", &format!("{SOURCES}/replica.c"))
}

/// A replica whose `main` is in another file.
pub fn replica_from(name: &str, main: &str) -> PathBuf {
    let [store, link] = ["store.c", "link.c"].map(|name| format!("{SOURCES}/{name}"));
    CProgram::new(name, &[main, &store, &link]).with_rfxdv().flag("-lz").build()
}

/// Whether the replica should take line `number`. Some that it should not are neighbours.
pub fn is_valid(number: u64) -> bool {
    !number.is_multiple_of(101) && !number.is_multiple_of(304)
}

/// Line `number` of the input. Some take several packets.
pub fn line(number: u64) -> String {
    let padding = if number.is_multiple_of(50) { 4000 } else { number % 40 };
    let sign = if is_valid(number) { '=' } else { '?' };
    format!("key{number}{sign}{}", "v".repeat(padding as usize))
}

/// A sender's input and a replica's log.
#[derive(Debug)]
pub struct Files {
    /// What the sender reads.
    pub input: PathBuf,
    /// What the replica writes.
    pub log: PathBuf,
    /// How many lines the input has.
    pub lines: u64,
}

impl Files {
    /// An input of so many `lines`, and no log yet.
    pub fn new(name: &str, lines: u64) -> Self {
        let name = format!("replicated-log/{name}");
        fs::remove_dir_all(scratch_dir(&name)).unwrap();
        let directory = scratch_dir(&name);
        let mut files =
            Self { input: directory.join("input"), log: directory.join("log"), lines: 0 };
        files.extend_to(lines);
        files
    }

    /// Appends to the input until it has so many `lines`.
    pub fn extend_to(&mut self, lines: u64) {
        let text: String = (self.lines + 1..=lines).map(|number| line(number) + "\n").collect();
        let mut input = File::options().create(true).append(true).open(&self.input).unwrap();
        input.write_all(text.as_bytes()).unwrap();
        self.lines = self.lines.max(lines);
    }

    /// Checks that the log holds exactly the valid lines up to its last whole record, each once
    /// and in order, and returns that record's number. It shares no code with the replica.
    #[track_caller]
    pub fn audit(&self) -> u64 {
        let bytes = fs::read(&self.log).unwrap_or_default();
        let Some((header, mut rest)) = bytes.split_at_checked(12) else { return 0 };
        assert_eq!(header, b"repl-log\x01\0\0\0");
        let mut last = 0;
        while let Some((header, after)) = rest.split_at_checked(24)
            && let length = u32::from_le_bytes(header[4..8].try_into().unwrap())
            && let Some((payload, after)) = after.split_at_checked(length as usize)
        {
            let number = u64::from_le_bytes(header[8..16].try_into().unwrap());
            assert_eq!(Some(number), (last + 1..).find(|&n| is_valid(n)), "after record {last}");
            assert!(payload == line(number).as_bytes(), "record {number} has the wrong bytes");
            (last, rest) = (number, after);
        }
        last
    }

    /// As [`Self::audit`], and the log must have every valid line.
    #[track_caller]
    pub fn assert_complete(&self) {
        assert_eq!(Some(self.audit()), (1..=self.lines).rfind(|&number| is_valid(number)));
    }
}

/// What a sender has printed.
#[derive(Debug, Default, Clone, Copy)]
pub struct Outcomes {
    /// The newest record that it says is in the log.
    pub newest: u64,
    /// How many WRITEs succeeded.
    pub stored: u64,
    /// How many records had an unknown outcome, and turned out to be stored.
    pub found: u64,
    /// How many were rejected.
    pub rejected: u64,
}

impl Outcomes {
    /// Adds the output of one run, and checks that just the invalid lines were rejected.
    #[track_caller]
    pub fn and(mut self, output: &str) -> Self {
        let whole_lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        for line in whole_lines {
            let (number, outcome) = line.split_once(' ').expect("NUMBER OUTCOME");
            let number = number.parse().unwrap();
            match (outcome, is_valid(number)) {
                ("stored", true) => self.stored += 1,
                ("found", true) => self.found += 1,
                ("rejected", false) => self.rejected += 1,
                _ => panic!("the sender said {line:?}"),
            }
            if is_valid(number) {
                assert!(number > self.newest, "record {number} was reported twice");
                self.newest = number;
            }
        }
        self
    }
}
