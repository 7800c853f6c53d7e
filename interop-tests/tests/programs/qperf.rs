//! qperf, which can address a RoCE device only through rdma_cm, and uses that only for RC.

use rfx_interop::{Output, Pair, Run};

use crate::{Ends, in_both_places};

const PORT: u16 = 19765;

/// What the client and the server printed.
fn qperf(ends: &Ends, arguments: &[&str]) -> [Output; 2] {
    let [mut server, mut client] = ends.commands("qperf");
    let mut server = server.start();
    server.wait_for_port(PORT);
    let output = client.args(["--time", "1", "--timeout", "30"]).args(arguments).start().wait();
    // The server takes one request at a time, so the test's process has left its counters by then.
    let [_, mut quit] = ends.commands("qperf");
    quit.arg("quit").run();
    [output, server.succeed()]
}

/// Only the client leaves counters: the server's process ends by destroying a null queue pair.
#[test]
fn rc() {
    in_both_places(|ends| {
        let [output, _] = qperf(&ends, &["--use_cm", "1", "rc_bw"]);
        assert!(output.status.success() && output.stdout.contains("bw  ="), "{output}");
        let links: &[_] =
            if std::ptr::eq(ends.server, ends.client) { &["local"] } else { &["xdp", "udp"] };
        let [_, client] = ends.counters.map(|file| file.totals());
        let frames =
            |way| links.iter().map(|link| client[&format!("{link}_{way}_frames")]).sum::<u64>();
        assert!(frames("tx") >= 200 && frames("rx") > 0, "{client:?}");
    });
}

/// These name the peer by its LID alone, which means nothing on Ethernet.
#[test]
fn ud_and_uc_are_refused() {
    let Pair { a, b } = Pair::new();
    for test in ["ud_lat", "uc_lat"] {
        let ends = Ends::new(&a, &b);
        let [client, server] = qperf(&ends, &[test]);
        // Whichever end is refused first stops the other.
        let explained = [&client, &server].iter().any(|end| end.stderr.contains("only a LID"));
        assert!(!client.status.success() && explained, "{client}\n{server}");
    }
}
