//! Two hosts with a third between them, and stock programs across it.

use std::process::Command;

use rfx_interop::{Host, IFACE, Link, Output, Run, scratch_dir};

/// `b`'s addresses behind the router.
pub const FAR_V4: &str = "198.51.100.2";
pub const FAR_V6: &str = "2001:db8:1::2";

/// The middle host's ports are `near`, towards `a`, and `far`.
pub struct Net {
    pub a: Host,
    pub b: Host,
    pub middle: Host,
}

impl Net {
    fn plugged() -> Self {
        let net = Self { a: Host::new(1), b: Host::new(2), middle: Host::new(3) };
        for (host, port) in [(&net.a, "near"), (&net.b, "far")] {
            host.plug_into(&net.middle, port, Link::default());
            net.middle.ip(&format!("link set {port} up"));
        }
        net
    }

    pub fn bridged() -> Self {
        let net = Self::plugged();
        net.middle.ip("link add bridge up type bridge mcast_snooping 0");
        for (host, port) in [(&net.a, "near"), (&net.b, "far")] {
            net.middle.ip(&format!("link set {port} master bridge"));
            host.configure(IFACE);
        }
        [&net.a, &net.b].into_iter().for_each(|host| host.wait_for_link(IFACE));
        net
    }

    pub fn routed() -> Self {
        let net = Self::plugged();
        net.middle.sysctl("net/ipv4/ip_forward", "1");
        net.middle.sysctl("net/ipv6/conf/all/forwarding", "1");
        for (host, port, v4, v6, number) in [
            (&net.a, "near", "192.0.2.", "2001:db8::", 1),
            (&net.b, "far", "198.51.100.", "2001:db8:1::", 2),
        ] {
            host.ip(&format!("link set {IFACE} up"));
            for (network, len) in [(v4, 24), (v6, 64)] {
                net.middle.ip(&format!("address add {network}254/{len} dev {port}"));
                host.ip(&format!("address add {network}{number}/{len} dev {IFACE}"));
                host.ip(&format!("route add default via {network}254"));
            }
            host.wait_for_link(IFACE);
            net.middle.wait_for_link(port);
        }
        net
    }

    /// Runs `line` as a server on `b` and as a client on `a`, which adds `address` to it.
    pub fn pass(&self, flags: &[&str], line: &str, address: &str) {
        let mut server = rfx(&self.b, flags, line).start();
        server.wait_for_port(18515);
        let client = rfx(&self.a, flags, line).arg(address).run();
        for output in [client, server.succeed()] {
            assert!(
                !output.stdout.contains("invalid data") && !output.stderr.contains("rfx:"),
                "{output}"
            );
        }
    }

    /// tshark's `fields` of the first `count` frames that pass `filter` and reach the middle while `work` runs.
    pub fn watch(
        &self,
        count: u32,
        filter: &str,
        fields: &str,
        work: impl FnOnce(),
    ) -> Vec<String> {
        let file = scratch_dir("network").join(format!("{}.pcapng", std::process::id()));
        let mut dumpcap = self.middle.command("sh");
        dumpcap.args(["-c", r#"exec dumpcap -i near -c "$2" -f "$0" -w - >"$1""#, filter]);
        dumpcap.arg(&file).arg(count.to_string());
        let mut dumpcap = dumpcap.start();
        dumpcap.wait_for_error_line("File:");
        work();
        dumpcap.succeed();
        let mut tshark = Command::new("tshark");
        tshark.args(["-n", "-Tfields", "-Eseparator=/s", "-r"]).arg(&file);
        let output = tshark.args(fields.split(' ').map(|field| format!("-e{field}"))).run();
        std::fs::remove_file(file).unwrap();
        let mut lines: Vec<_> = output.stdout.lines().map(String::from).collect();
        lines.sort();
        lines.dedup();
        lines
    }
}

pub fn rfx(host: &Host, flags: &[&str], line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = host.rfx(flags, words.next().unwrap());
    command.args(words);
    command
}

/// Runs rping to `address`, for which `server` is to listen at `bound`.
pub fn rping(server: (&Host, &[&str]), client: (&Host, &[&str]), bound: &str, address: &str) {
    let mut serving =
        rfx(server.0, server.1, &format!("stdbuf -oL rping -s -d -V -C 3 -a {bound}")).start();
    serving.wait_for_line("rdma_listen");
    rfx(client.0, client.1, &format!("rping -c -V -C 3 -a {address}")).run();
    serving.succeed();
}

#[track_caller]
pub fn assert_says(output: &Output, words: &str) {
    assert!(
        output.stderr.lines().any(|line| line.starts_with("rfx: ") && line.contains(words)),
        "{output}"
    );
}
