//! The replicated log example, through crashes of either side.
//!
//! `kill -9` loses a process and not the page cache, so nothing here tests fsync against a loss of
//! power. It does test that success waits for the fsync.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use rfx_interop::replicated_log::{self as example, Files, Outcomes, PORT};
use rfx_interop::{Pair, Process, Run, wait_until};

const TESTS: &str = "interop-tests/tests/replicated_log";
/// How many slots the ring has.
const SLOTS: u64 = 64;
/// The bytes of a record before its payload.
const HEADER: usize = 24;
/// Unlike AF_XDP's queues, it is free as soon as its last user is dead.
const LINK: [&str; 2] = ["--link", "packet"];

struct Bed {
    hosts: Pair,
    files: Files,
    replica: PathBuf,
}

impl Bed {
    fn new(name: &str, lines: u64, replica: PathBuf) -> Self {
        Self { hosts: Pair::new(), files: Files::new(name, lines), replica }
    }

    fn replica(&self) -> Process {
        let mut command = self.hosts.a.rfx(&LINK, &self.replica);
        command.args(self.address()).arg(&self.files.log).start()
    }

    fn sender(&self) -> Process {
        let mut command = self.hosts.b.rfx(&LINK, example::sender());
        command.args(self.address()).arg(&self.files.input).start()
    }

    fn address(&self) -> [String; 2] {
        [self.hosts.a.ipv4().to_string(), PORT.to_string()]
    }

    /// Runs a sender to its end, against a new replica. Returns what both said.
    fn replicate(&self) -> (Outcomes, String) {
        let mut replica = self.replica();
        let outcomes = Outcomes::default().and(&self.sender().succeed().stdout);
        self.files.assert_complete();
        (outcomes, replica.kill().stderr)
    }
}

#[test]
fn either_side_is_killed_200_times() {
    let seed = std::env::var("RFX_SIM_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut bed = Bed::new("kills", 0, example::replica());
    let mut ended = Outcomes::default();
    let new_sender = |bed: &mut Bed| {
        bed.files.extend_to(bed.files.audit() + 5000);
        bed.sender()
    };
    let (mut replica, mut sender) = (bed.replica(), new_sender(&mut bed));
    let mut kills = [0, 0];
    while kills[0] + kills[1] < 200 {
        // Most kills fall amid traffic, and the rest in a start, a recovery or a handshake.
        if random.u32(..4) > 0 {
            let printed = sender.stdout().len();
            wait_until("progress", || sender.stdout().len() > printed || !sender.is_running());
        }
        thread::sleep(Duration::from_micros(random.u64(..8000)));
        assert!(replica.is_running(), "{}", replica.wait());
        if !sender.is_running() {
            ended = ended.and(&sender.succeed().stdout);
            sender = new_sender(&mut bed);
        } else if random.bool() {
            ended = ended.and(&sender.kill().stdout);
            sender = new_sender(&mut bed);
            kills[0] += 1;
        } else {
            replica.kill();
            // Now, since a later sender would put back whatever was lost.
            let (promised, kept) = (ended.and(&sender.stdout()).newest, bed.files.audit());
            assert!(kept >= promised, "the log ends at {kept}, but {promised} succeeded");
            replica = bed.replica();
            kills[1] += 1;
        }
    }
    let outcomes = ended.and(&sender.succeed().stdout);
    bed.files.assert_complete();
    println!("{kills:?} kills of sender and replica: {outcomes:?}");
    assert!(outcomes.stored > 10 * SLOTS && outcomes.rejected > 0, "{outcomes:?}");
}

/// The input fits the ring, so the crash is all that can lose a record.
#[test]
fn with_commit_off_a_kill_loses_records_that_succeeded() {
    let plain = example::replica_from("log-plain", &format!("{TESTS}/plain_replica.c"));
    let bed = Bed::new("control", SLOTS, plain);
    let mut replica = bed.replica();
    bed.sender().succeed();
    wait_until("an undisturbed replica has all", || bed.files.audit() == SLOTS);
    replica.kill();

    let loses = (0..200).any(|_| {
        fs::remove_file(&bed.files.log).unwrap();
        let (mut replica, mut sender) = (bed.replica(), bed.sender());
        sender.wait_for_line("stored");
        replica.kill();
        let (promised, kept) =
            (Outcomes::default().and(&sender.stdout()).newest, bed.files.audit());
        println!("{promised} succeeded, and {kept} are in the log");
        kept < promised
    });
    assert!(loses);
}

#[test]
fn no_write_succeeds_unless_its_fsync_does_and_the_next_replica_settles_it() {
    let failing = example::replica_from("log-failing", &format!("{TESTS}/failing_disk.c"));
    let mut bed = Bed::new("failing", 200, failing);
    let (mut replica, mut sender) = (bed.replica(), bed.sender());
    let output = replica.wait();
    assert!(!output.status.success() && output.stderr.contains("Input/output"), "{output}");
    assert_eq!(sender.stdout(), "");

    let written = bed.files.audit();
    bed.replica = example::replica();
    let _replica = bed.replica();
    let outcomes = Outcomes::default().and(&sender.succeed().stdout);
    assert!(written > 0);
    assert_eq!((outcomes.found, outcomes.stored, outcomes.rejected), (written, 199 - written, 1));
    bed.files.assert_complete();
}

#[test]
fn a_torn_tail_is_cut_off_and_sent_again() {
    let bed = Bed::new("torn", 20, example::replica());
    assert_eq!(bed.replicate().0.stored, 20);
    let whole = fs::read(&bed.files.log).unwrap();
    let flipped = [&whole[..whole.len() - 1], b"x"].concat();
    let zeros = [&whole[..], &[0; 5000]].concat();
    let last = whole.len() - HEADER - example::line(20).len();
    // Pages reach the disk in any order, so a whole record can follow a torn one.
    let holed = [&whole[..last - 3], &[0; 3], &whole[last..]].concat();
    let overlong = [&whole[..last], &[0xff; 100_000]].concat();
    for (torn, resent) in [
        (&whole[..whole.len() - 3], 1),
        (&whole[..last + HEADER / 2], 1),
        (&flipped, 1),
        (&holed, 2),
        (&overlong, 1),
        (&zeros, 0),
        (&whole[..5], 20),
    ] {
        fs::write(&bed.files.log, torn).unwrap();
        let (outcomes, complaints) = bed.replicate();
        assert_eq!((outcomes.stored, complaints.contains("torn tail")), (resent, resent < 20));
        assert_eq!(fs::read(&bed.files.log).unwrap(), whole);
    }

    let printed = Command::new(&bed.replica).arg("--print").arg(&bed.files.log).run().stdout;
    assert_eq!(
        printed,
        (1..=20).map(|n| format!("{n} {}\n", example::line(n))).collect::<String>()
    );
}

#[test]
fn a_log_that_no_crash_explains_is_refused_and_left_alone() {
    let bed = Bed::new("refused", 3000, example::replica());
    bed.replicate();
    let whole = fs::read(&bed.files.log).unwrap();
    for (at, words) in [(0, "not a replica's log"), (8, "another version"), (100, "damaged after")]
    {
        let mut changed = whole.clone();
        changed[at] ^= 2;
        fs::write(&bed.files.log, &changed).unwrap();
        let output = bed.replica().wait();
        assert!(output.status.code() == Some(1) && output.stderr.contains(words), "{output}");
        assert!(fs::read(&bed.files.log).unwrap() == changed);
    }

    fs::write(&bed.files.log, &whole).unwrap();
    let mut first = bed.replica();
    first.wait_for_port(PORT);
    assert!(bed.replica().wait().stderr.contains("in use by another replica"));
    fs::write(&bed.files.input, "a=1\n").unwrap();
    assert!(bed.sender().wait().stderr.contains("more records than the file has lines"));
}

#[test]
fn half_a_line_is_not_stored() {
    let bed = Bed::new("half", 0, example::replica());
    let mut replica = bed.replica();
    fs::write(&bed.files.input, "a=1\nb=10").unwrap();
    let output = bed.sender().succeed();
    assert!(output.stdout == "1 stored\n" && output.stderr.contains("no end yet"), "{output}");
    fs::write(&bed.files.input, "a=1\nb=1000\n").unwrap();
    bed.sender().succeed();
    replica.kill();
    let printed = Command::new(&bed.replica).arg("--print").arg(&bed.files.log).run().stdout;
    assert_eq!(printed, "1 a=1\n2 b=1000\n");
}

#[test]
fn the_sender_needs_nothing_of_rfx() {
    let libraries = |program: &Path| Command::new("ldd").arg(program).run().stdout;
    assert!(libraries(&example::replica()).contains("librfx"));
    assert!(!libraries(&example::sender()).contains("librfx"));
}
