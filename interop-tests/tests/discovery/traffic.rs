//! `rfx run --require-traffic`.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;

use rfx_interop::{CounterFile, Host, Output, Pair, Run, rfx_binary, wait_until};

use crate::source;

const PORT: u16 = 18515;

fn counting(host: &Host, script: &str) -> Command {
    let mut command = host.rfx(&["--require-traffic"], "sh");
    command.args(["-c", script]).arg(rfx_binary());
    command
}

/// How often the device was opened, then the requests and bytes that it completed, and those that it took.
#[track_caller]
pub fn summary(output: &Output) -> [u64; 5] {
    let line = output.stderr.lines().rfind(|line| line.starts_with("rfx: the device was opened"));
    let numbers = line.unwrap_or_default().split(' ').filter_map(|word| word.parse().ok());
    numbers.collect::<Vec<_>>().try_into().unwrap_or_else(|_| panic!("no summary in {output}"))
}

#[test]
fn success_without_traffic_is_failure() {
    let Pair { a, b: _b } = Pair::new();
    for (script, status, words) in [
        ("true", 1, "which no process opened"),
        ("ibv_devinfo; ibv_devinfo", 1, "which was opened 2 times"),
        // These frames are only an attempt to connect.
        ("rping -s -p 1 & rping -c -a 192.0.2.1 -p 2; kill $!", 1, "nothing crossed"),
        ("exit 7", 7, "nothing crossed"),
    ] {
        let output = counting(&a, script).start().wait();
        assert!(output.status.code() == Some(status) && output.stderr.contains(words), "{output}");
    }
    let missing = a.rfx(&["--require-traffic"], "no-such-program").start().wait();
    assert_eq!(missing.status.code(), Some(127), "{missing}");
}

#[test]
fn the_sum_is_that_of_the_childrens_counters() {
    let Pair { a, b } = Pair::new();
    let mut server = b.rfx(&[], "sh").args(["-c", "ibv_rc_pingpong -g 1 -c"]).start();
    server.wait_for_port(PORT);
    let file = CounterFile::new("client");
    let mut client = counting(&a, "ibv_devinfo && ibv_rc_pingpong -g 1 -c 192.0.2.2");
    let output = client.env("RFX_COUNTERS", file.path()).run();
    server.succeed();
    assert_eq!(summary(&output), [2, 1000, 1000 * 4096, 1000, 1000 * 4096]);
    assert_eq!(file.totals()["bytes_taken"], 1000 * 4096);
}

#[test]
fn more_devices_than_the_command_has_descriptors_for_all_count() {
    let Pair { a, b: _b } = Pair::new();
    let script = r#"until prlimit --pid $PPID --nofile --raw | grep -q " $(ulimit -Hn) $(ulimit -Hn) "; do :; done
        prlimit --pid $PPID --nofile=12
        for port in 1 2 3 4 5 6; do ibv_rc_pingpong -g 1 -e -n 10 -p $port & done
        for port in 1 2 3 4 5 6; do
            until ss -Htln sport = $port | grep -q .; do sleep 0.01; done
        done
        for port in 1 2 3 4 5 6; do ibv_rc_pingpong -g 1 -e -n 10 -p $port 192.0.2.1; done; wait"#;
    assert_eq!(summary(&counting(&a, script).run())[..2], [12, 120]);
}

/// The child is another user's, on another host, under an `rfx run` of its own, and is killed.
#[test]
fn a_child_counts_wherever_it_runs_and_however_it_ends() {
    let Pair { a, b } = Pair::new();
    let script = r#"mount --bind "${0%/*}" /mnt; nsenter --net="$1" setpriv --reuid 65534 --regid 65534 \
        --clear-groups env -u LD_PRELOAD RFX_RECORDS=off /mnt/rfx run --require-traffic -- \
        sh -c 'echo $$; exec rping -s -P'; true"#;
    let mut server = counting(&a, script).arg(b.namespace_path()).start();
    let child = server.read_line();
    let mut client = a.rfx(&[], "rping");
    client.args(["-c", "-V", "-C", "50", "-a", "192.0.2.2"]);
    wait_until("the client is served", || client.start().wait().status.success());
    // Its own thread must count the traffic, which asking with `rfx stat` would do too. So this
    // waits until that thread has begun a round since.
    let rounds = || {
        let script =
            r#"cd /proc/$0/task; grep ^voluntary $(grep -l 'Name:.rfx-tally' */status) | cut -f2"#;
        Command::new("sh").args(["-c", script, &child]).run().stdout.trim().parse::<u64>().unwrap()
    };
    let before = rounds();
    wait_until("the traffic is counted", || rounds() >= before + 3);
    Command::new("sh").args(["-c", "kill -KILL $0", &child]).run();
    let output = server.succeed();
    let [_, completed, _, taken, _] = summary(&output);
    assert!(completed >= 199 && taken == 100, "{output}");
    let lines: Vec<_> = output.stderr.lines().filter(|line| line.starts_with("rfx: the")).collect();
    assert_eq!(lines, [lines[0]; 2]);
}

#[test]
fn signals_pass_both_ways_and_nothing_is_left() {
    let Pair { a, b: _b } = Pair::new();
    let mut trapping =
        counting(&a, "trap 'exit 9' USR1; echo $RFX_TALLY; while :; do sleep 0.01; done").start();
    let socket = trapping.read_line();
    assert!(Path::new(&socket).exists());
    trapping.signal(libc::SIGUSR1);
    assert_eq!(trapping.wait().status.code(), Some(9));
    assert!(!Path::new(&socket).parent().unwrap().exists());

    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGPIPE, libc::SIGKILL] {
        let mut sleeper = counting(&a, "echo $RFX_TALLY; exec sleep 600").start();
        let socket = sleeper.read_line();
        sleeper.signal(signal);
        // This waits for the program too, which has the same output.
        assert_eq!(sleeper.wait().status.signal(), Some(signal));
        let was_left = std::fs::remove_dir_all(Path::new(&socket).parent().unwrap()).is_ok();
        assert_eq!(was_left, signal == libc::SIGKILL);
    }
}

#[test]
fn a_signal_comes_once_whether_it_is_sent_to_the_command_or_to_its_group() {
    let Pair { a, b: _b } = Pair::new();
    let mut command = a.rfx(&["--require-traffic"], "/usr/bin/python3");
    let mut counter = command.arg(source("count_signals.py")).process_group(0).start();
    counter.wait_for_line("ready");
    // The kernel queues these, so a second copy could not hide behind the first.
    let script =
        "until [ $(wc -w </proc/$0/task/$0/children) = 2 ]; do :; done; kill -RTMIN -- -$0";
    Command::new("bash").args(["-c", script]).arg(counter.id().to_string()).run();
    counter.signal(libc::SIGRTMIN());
    counter.signal(libc::SIGRTMIN() + 1);
    assert_eq!(counter.wait().stdout, "ready\ngot\ngot\n");
}

#[test]
fn the_program_starts_as_it_would_without_the_flag() {
    let Pair { a, b: _b } = Pair::new();
    let state = |flags: &[&str], words: &[&str]| {
        let mut command = a.command("env");
        command.args(["--ignore-signal=CHLD,PIPE", "--block-signal=USR2"]).arg(rfx_binary());
        command.arg("run").args(flags).args(words).start().wait().stdout
    };
    for words in [&["grep", "^Sig[BI]", "/proc/self/status"][..], &["ls", "/proc/self/fd"]] {
        let plain = state(&[], words);
        assert!(!plain.is_empty() && plain == state(&["--require-traffic"], words), "{plain}");
    }
}
