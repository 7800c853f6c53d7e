//! The calls of librdmacm that the stock programs leave out, from `calls.c`.

use std::path::PathBuf;
use std::time::Duration;

use rfx_interop::{CProgram, Host, Pair, Run};

fn program() -> PathBuf {
    CProgram::new("cm-calls", &["interop-tests/tests/cm/calls.c"]).flag("-lrdmacm").build()
}

macro_rules! cases {
    ($($case:ident),*) => {$(
        #[test]
        fn $case() {
            let Pair { a, b: _b } = Pair::new();
            a.rfx(&[], program()).args([stringify!($case), &a.ipv4().to_string()]).run();
        }
    )*};
}

cases!(
    binding,
    channels,
    handshake,
    echoed_depths,
    extra_depth,
    refusal,
    transports,
    datagrams,
    departure
);

#[test]
fn twenty_thousand_connections_leak_nothing() {
    let Pair { a, b } = Pair::new();
    let start = |host: &Host, case: &str| {
        let mut command = host.rfx(&[], program());
        // What malloc keeps in its per-thread caches would count as in use.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        command.args([case, &a.ipv4().to_string()]).start()
    };
    let mut server = start(&a, "serve_cycles");
    server.wait_for_line("listening");
    let client = start(&b, "run_cycles");
    for process in [client, server] {
        print!("{}", process.patience(Duration::from_secs(300)).succeed().stdout);
    }
}
