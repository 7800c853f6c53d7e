//! Instructions and locked operations in user space, as callgrind counts them. Unlike times, they
//! do not depend on the machine's speed or load.

use std::fs;
use std::path::{Path, PathBuf};

use rfx_interop::{Output, Pair, Run, scratch_dir};

use super::Experiment;
use crate::baselines::figure;
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::row::Sample;
use crate::row::Target::AtMost;
use crate::scenario;

pub const EXPERIMENT: Experiment =
    Experiment::new("instructions", "Counted by callgrind, link MTU 1500", run).rounds(1);

/// It includes the little that the post does after its system call, where callgrind cannot stop.
const REPLY: &str = "From a 64 B SEND until its reply is posted";
const REQUESTER: &str = "A 32 B WRITE in a list, requester";
const RESPONDER: &str = "A 32 B WRITE in a list, responder";
const EMPTY: &str = "An empty poll";

fn run(lab: &Lab) {
    let pair = lab.pair(Mtu::SMALL.link);
    lab.rounds(|| {
        let (output, dumps) = count(pair);
        let printed = |name| figure(&output, name);
        for (work, name, per_dump, most_instructions, most_locked) in [
            (REPLY, "reply", 1.0, Some(4000.0), Some(12.0)),
            (REQUESTER, "requester", printed("writes"), Some(600.0), None),
            (RESPONDER, "responder", printed("writes"), Some(600.0), None),
            (EMPTY, "empty", printed("empty_polls"), None, Some(0.0)),
        ] {
            let dump = median(&dumps, name);
            let kept = scratch_dir("bench").join(format!("callgrind.{name}"));
            fs::write(kept, &dump.text).expect("cannot keep callgrind's output");
            let each = |who, count: u32| Sample::new(who, f64::from(count) / per_dump, "each");
            lab.note(work, each("instructions", dump.instructions), most_instructions.map(AtMost));
            lab.note(work, each("locked operations", dump.locked), most_locked.map(AtMost));
        }
        for (work, name) in [("A reply", "reply_frames"), ("A list of 32", "list_frames")] {
            lab.note(work, Sample::new("frames", printed(name), "each"), None);
        }
    });
}

/// Plays the scenario under callgrind.
fn count(pair: &Pair) -> (Output, Vec<Dump>) {
    let directory = scratch_dir(&format!("bench/dumps-{}", std::process::id()));
    let program = scenario::program("bench-instructions", &["instructions.c", "lockstep.c"]);
    let output = Rfx::extended(pair)
        .command(&pair.b, "valgrind")
        .args(["--tool=callgrind", "--quiet", "--collect-bus=yes", "--collect-atstart=no"])
        // A thread that spins on the stopped clock must not keep the others from running.
        .arg("--fair-sched=yes")
        .arg(format!("--callgrind-out-file={}/%p", directory.display()))
        .arg(program)
        .args(["instructions", &pair.a.namespace_path()])
        .start()
        .patience(scenario::PATIENCE)
        .succeed();
    let read = |path: PathBuf| Dump::parse(fs::read_to_string(path).expect("an unreadable dump"));
    let dumps = files_in(&directory).filter_map(read).collect();
    fs::remove_dir_all(directory).expect("cannot remove callgrind's output");
    (output, dumps)
}

fn files_in(directory: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).expect("it was just made").flatten().map(|entry| entry.path())
}

/// The middle one, by instructions, of the dumps called `name`.
fn median<'a>(dumps: &'a [Dump], name: &str) -> &'a Dump {
    let mut named: Vec<_> = dumps.iter().filter(|dump| dump.name == name).collect();
    named.sort_by_key(|dump| dump.instructions);
    named.get(named.len() / 2).unwrap_or_else(|| panic!("no round of {name:?} could be counted"))
}

/// What callgrind wrote at one request of the program's.
#[derive(Debug)]
struct Dump {
    name: String,
    instructions: u32,
    locked: u32,
    text: String,
}

impl Dump {
    /// There is none in what callgrind writes by itself when a process ends.
    fn parse(text: String) -> Option<Self> {
        let field = |prefix| text.lines().find_map(|line| line.strip_prefix(prefix));
        let name = field("desc: Trigger: Client Request: ")?.to_owned();
        assert_eq!(field("events: "), Some("Ir Ge"));
        // Callgrind leaves out the zeros at the end of a line.
        let totals = field("totals: ").expect("a dump has totals").split_whitespace();
        let mut totals = totals.map(|total| total.parse().expect("a total is a number"));
        let (instructions, locked) = (totals.next()?, totals.next().unwrap_or(0));
        Some(Self { name, instructions, locked, text })
    }
}
