//! The calls of librdmacm that the stock programs leave out, from the C programs beside this file.

use std::path::PathBuf;
use std::time::Duration;

use rfx_interop::{CProgram, Host, Pair, Run};

fn program(name: &str) -> PathBuf {
    let source = format!("interop-tests/tests/cm/{name}.c");
    CProgram::new(&format!("cm-{name}"), &[&source]).flag("-lrdmacm").build()
}

macro_rules! cases {
    ($program:literal: $($case:ident),*) => {$(
        #[test]
        fn $case() {
            let Pair { a, b: _b } = Pair::new();
            a.rfx(&[], program($program)).args([stringify!($case), &a.ipv4().to_string()]).run();
        }
    )*};
}

cases!("calls": binding, channels, handshake, echoed_depths, extra_depth, refusal);
cases!("calls": transports, datagrams, departure);
cases!("waking": each_event_is_an_edge, only_events_make_it_ready, signals_interrupt_a_wait);
cases!("waking": each_waiter_gets_an_event, a_duplicate_serves, closing_by_hand_ends_the_ids);
cases!("forks": a_child_connects, a_child_uses_the_context, registered_pages_reach_a_child);

#[test]
fn twenty_thousand_connections_leak_nothing() {
    let Pair { a, b } = Pair::new();
    let start = |host: &Host, case: &str| {
        let mut command = host.rfx(&[], program("calls"));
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
