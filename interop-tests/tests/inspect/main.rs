//! `rfx inspect` and the Wireshark dissector, against tshark and against what programs really did.

mod compressed;
mod duplicates;
mod formats;
mod live;
mod offload;
mod recorded;
mod tunnels;

use std::path::Path;
use std::process::Command;

use rfx_interop::{Run, rfx_binary};
use serde_json::Value;

/// The lines of `rfx inspect --json --all`.
#[derive(Debug, PartialEq)]
struct Report(Vec<Value>);

impl Report {
    #[track_caller]
    fn of(file: &Path) -> Self {
        Self::parse(&inspect().arg(file).run().stdout)
    }

    fn parse(text: &str) -> Self {
        Self(text.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    fn events(&self, kind: &str) -> Vec<&Value> {
        self.0.iter().filter(|line| line["event"] == kind).collect()
    }

    /// The text of all notes.
    fn notes(&self) -> String {
        self.0.iter().filter_map(|line| line["text"].as_str()).collect()
    }

    fn connections(&self) -> Vec<&Value> {
        self.0.iter().filter(|line| line["type"] == "connection").collect()
    }

    /// The sum of one count over both ends of every connection.
    fn total(&self, count: &str) -> u64 {
        let ends = self.connections().into_iter().flat_map(|line| line["ends"].as_array().unwrap());
        ends.filter(|end| !end["sent"].is_null())
            .map(|end| end["sent"][count].as_u64().unwrap())
            .sum()
    }

    fn summary(&self, count: &str) -> u64 {
        self.0.last().unwrap()[count].as_u64().unwrap()
    }
}

fn inspect() -> Command {
    let mut command = Command::new(rfx_binary());
    command.args(["inspect", "--json", "--all"]);
    command
}

/// A row of `fields` for each frame. A field that occurs more than once has commas between.
#[track_caller]
fn tshark(file: &Path, flags: &[&str], fields: &[&str]) -> Vec<Vec<String>> {
    let mut command = Command::new("tshark");
    command.arg("-nr").arg(file).args(flags).arg("-Tfields");
    let output = command.args(fields.iter().map(|field| format!("-e{field}"))).run();
    output.stdout.lines().map(|line| line.split('\t').map(Into::into).collect()).collect()
}
