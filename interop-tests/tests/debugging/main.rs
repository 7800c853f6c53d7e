//! Under the sanitizers and valgrind, a correct program is clean and a wrong one is caught.

use std::process::Command;
use std::time::Duration;

use rfx_interop::{CProgram, CounterFile, Host, Output, Pair, Run};

#[derive(Debug, Clone, Copy)]
enum Tool {
    /// A compiler, and what follows its `-fsanitize=`.
    Sanitizer(&'static str, &'static str),
    Memcheck,
}

impl Tool {
    fn command(self, host: &Host, link: &str) -> Command {
        let (sources, flags) = (["interop-tests/tests/debugging/echo.c"], ["--link", link]);
        let program = |name: &str| CProgram::new(name, &sources).flag("-lrdmacm");
        match self {
            Self::Sanitizer(compiler, kind) => {
                let program = program(&format!("echo-{compiler}-{kind}")).compiler(compiler);
                host.rfx(&flags, program.flag(format!("-fsanitize={kind}")).build())
            }
            Self::Memcheck => {
                let mut command = host.rfx(&flags, "valgrind");
                command.args(["--quiet", "--leak-check=full", "--error-exitcode=9"]);
                command.arg(program("echo").build());
                command
            }
        }
    }

    /// What the client and the server print. Only the client makes the mistake.
    fn echo(self, [here, there]: [&Host; 2], link: &str, mistake: &str) -> [Output; 2] {
        let (address, patience) = (there.ipv4().to_string(), Duration::from_secs(240));
        let is_correct = matches!(mistake, "none" | "untidy");
        let counters = CounterFile::new(&format!("{self:?}").replace(['"', ' '], ""));
        let mut server = self.command(there, link);
        server.args(["server", &address, if is_correct { mistake } else { "none" }]);
        let mut server = server.start().patience(patience);
        server.wait_for_line("listening");
        let mut client = self.command(here, link);
        client.args(["client", &address, mistake]).env("RFX_COUNTERS", counters.path());
        let client = client.start().patience(patience).wait();
        let totals = counters.totals();
        let sent: u64 =
            totals.iter().filter(|(name, _)| name.ends_with("_tx_frames")).map(|(_, n)| n).sum();
        assert!(!is_correct || sent >= 60, "{totals:?}\n{client}");
        [client, if is_correct { server.wait() } else { server.kill() }]
    }

    /// Each mistake comes with the words by which the tool reports it.
    fn tells_right_from_wrong(self, mistakes: &[(&str, &str)]) {
        let Pair { a, b } = Pair::new();
        for (hosts, link, ending) in
            [([&a, &b], "auto", "none"), ([&a, &b], "packet", "untidy"), ([&a, &a], "udp", "none")]
        {
            for output in self.echo(hosts, link, ending) {
                let is_clean = output.status.success() && output.stderr.is_empty();
                assert!(is_clean && output.stdout.contains("echoed"), "{link}: {output}");
            }
        }
        // LeakSanitizer warns in the child of any program with threads.
        let [parent, _] = self.echo([&a, &b], "auto", "fork");
        assert!(parent.status.success(), "{parent}");
        for (mistake, report) in mistakes {
            let [client, _] = self.echo([&a, &b], "auto", mistake);
            assert!(
                !client.status.success() && client.stderr.contains(report),
                "{mistake}: {client}"
            );
        }
    }
}

const ADDRESS: &[(&str, &str)] = &[
    ("freed", "AddressSanitizer: heap-use-after-free"),
    ("leak", "Direct leak of 16 byte(s) in 1 object(s)"),
    ("fault", "AddressSanitizer: SEGV"),
];
const THREAD: &[(&str, &str)] =
    &[("race", "Location is global 'unguarded'"), ("fault", "ThreadSanitizer: SEGV")];

#[test]
fn address_sanitizer_of_gcc() {
    Tool::Sanitizer("gcc", "address").tells_right_from_wrong(ADDRESS);
}

#[test]
fn address_sanitizer_of_clang() {
    Tool::Sanitizer("clang", "address").tells_right_from_wrong(ADDRESS);
}

#[test]
fn thread_sanitizer_of_gcc() {
    Tool::Sanitizer("gcc", "thread").tells_right_from_wrong(THREAD);
}

#[test]
fn thread_sanitizer_of_clang() {
    Tool::Sanitizer("clang", "thread").tells_right_from_wrong(THREAD);
}

#[test]
fn memcheck() {
    Tool::Memcheck.tells_right_from_wrong(&[
        ("freed", "Invalid write"),
        ("unreceived", "depends on uninitialised value"),
        ("leak", "16 bytes in 1 blocks are definitely lost"),
    ]);
}
