//! Debian's benchmarks and middleware, unmodified, and other releases of rdma-core.

mod ecosystem;
mod iser;
mod libfabric;
mod mpi;
mod qperf;
mod releases;
mod rsockets;
mod ucx;

use std::process::Command;

use rfx_interop::{CounterFile, Host, Output, Pair, Run};

/// Where a server and its client run, and what they count there.
struct Ends<'a> {
    server: &'a Host,
    client: &'a Host,
    counters: [CounterFile; 2],
}

/// Runs `test` first on two hosts, then on one and the same.
fn in_both_places(test: impl Fn(Ends)) {
    let Pair { a, b } = Pair::new();
    test(Ends::new(&a, &b));
    test(Ends::new(&a, &a));
}

impl<'a> Ends<'a> {
    fn new(server: &'a Host, client: &'a Host) -> Self {
        Self { server, client, counters: ["server", "client"].map(CounterFile::new) }
    }

    /// `program` under `rfx run`, for the server and for the client, whose first argument is the
    /// server's address.
    fn commands(&self, program: &str) -> [Command; 2] {
        let mut commands = self.without_address(program);
        commands[1].arg(self.server.ipv4().to_string());
        commands
    }

    fn without_address(&self, program: &str) -> [Command; 2] {
        let mut commands = [self.server, self.client].map(|host| host.rfx(&[], program));
        for (command, file) in commands.iter_mut().zip(&self.counters) {
            command.env("RFX_COUNTERS", file.path());
        }
        commands
    }

    /// Runs both to their successful ends, and returns the client's output.
    #[track_caller]
    fn run(&self, [mut server, mut client]: [Command; 2], tcp_port: u16) -> Output {
        let mut server = server.start();
        server.wait_for_port(tcp_port);
        let client = client.start().wait();
        assert!(client.status.success(), "client: {client}\nserver: {}", server.kill());
        for output in [&client, &server.succeed()] {
            assert!(!output.stderr.contains("rfx:"), "{output}");
        }
        client
    }

    /// Checks that rfx carried frames enough for `bytes` from the client to the server, and some back.
    #[track_caller]
    fn assert_carried(self, bytes: u64) {
        // Between rfx devices, a frame is as full as the link's MTU lets it be.
        let frames = bytes.div_ceil(1500);
        let within_one_host = std::ptr::eq(self.server, self.client);
        let links: &[_] = if within_one_host { &["local"] } else { &["xdp", "packet", "udp"] };
        let [server, client] = self.counters.map(CounterFile::totals);
        let [out, back] = [(&client, &server), (&server, &client)].map(|(from, to)| {
            let sent: u64 = links.iter().map(|link| from[&format!("{link}_tx_frames")]).sum();
            sent.min(links.iter().map(|link| to[&format!("{link}_rx_frames")]).sum())
        });
        assert!(out >= frames && back > 0, "client: {client:?}\nserver: {server:?}");
    }
}
