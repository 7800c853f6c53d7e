//! Runs of bare AF_XDP, of bare UDP and of kernel TCP.

use rfx_interop::{Host, IFACE, Output, Pair, Run, release_dir};

use crate::meter;
use crate::row::{Rate, Sample};

/// What Ethernet, IPv4, UDP, the BTH and the ICRC add to a payload.
pub const OVERHEAD: u32 = 58;
/// How long a run lasts. rfx's runs are sized to take about as long.
pub const SECONDS: &str = "0.25";
/// A server is killed long before.
const SERVER_SECONDS: &str = "60";

/// Half a round trip, in µs.
#[derive(Clone, Copy, Debug)]
pub struct Latency {
    pub median: Sample,
    pub p99: Sample,
}

impl Latency {
    pub fn new(who: &'static str, median: f64, p99: f64) -> Self {
        Self { median: Sample::new(who, median, "µs"), p99: Sample::new(who, p99, "µs") }
    }

    fn printed(who: &'static str, output: &Output) -> Self {
        Self::new(who, figure(output, "half_round_trip_us"), figure(output, "p99_us"))
    }
}

/// Bare frames as long as a RoCE packet with `payload` bytes, which are all that counts.
pub fn bare_stream(pair: &Pair, payload: u32) -> Rate {
    let (output, cores) = bare(pair, ["sink", "source"], payload + OVERHEAD);
    Rate { who: "bare", per_second: figure(&output, "frames_per_s"), bytes: payload, cores }
}

pub fn bare_latency(pair: &Pair, frame: u32) -> Latency {
    Latency::printed("bare", &bare(pair, ["pong", "ping"], frame).0)
}

/// Datagrams that fill this MTU. All of their payload counts.
pub fn udp_stream(pair: &Pair, mtu: u32) -> Rate {
    const IP_AND_UDP: u32 = 28;
    let (output, cores) = udp(pair, ["sink", "source"], mtu - IP_AND_UDP);
    Rate { who: "bare UDP", per_second: figure(&output, "bytes_per_s"), bytes: 1, cores }
}

pub fn udp_latency(pair: &Pair, bytes: u32) -> Latency {
    Latency::printed("bare UDP", &udp(pair, ["pong", "ping"], bytes).0)
}

pub fn tcp_stream(pair: &Pair) -> Rate {
    tcp_stream_between([&pair.a, &pair.b])
}

/// The server's host comes first. They may be the same.
pub fn tcp_stream_between(hosts: [&Host; 2]) -> Rate {
    const WRITE: u32 = 128 << 10;
    let (output, cores) = tcp(hosts, "blocking", ["sink", "source"], WRITE);
    Rate { who: "TCP", per_second: figure(&output, "bytes_per_s"), bytes: 1, cores }
}

pub fn spinning_tcp_latency(pair: &Pair, bytes: u32) -> Latency {
    Latency::printed(
        "spinning TCP",
        &tcp([&pair.a, &pair.b], "spinning", ["pong", "ping"], bytes).0,
    )
}

pub fn blocking_tcp_latency(pair: &Pair, bytes: u32) -> Latency {
    Latency::printed(
        "blocking TCP",
        &tcp([&pair.a, &pair.b], "blocking", ["pong", "ping"], bytes).0,
    )
}

/// The number that a program printed as `name=NUMBER`.
#[track_caller]
pub fn figure(output: &Output, name: &str) -> f64 {
    let mut words = output.stdout.split_whitespace();
    let found = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
    found.unwrap_or_else(|| panic!("no {name} was printed: {output}"))
}

fn bare(pair: &Pair, roles: [&str; 2], frame: u32) -> (Output, Option<f64>) {
    run([&pair.a, &pair.b], "bare-xdp", [IFACE, "native"], roles, frame)
}

fn udp(pair: &Pair, roles: [&str; 2], bytes: u32) -> (Output, Option<f64>) {
    let [server, client] = [&pair.a, &pair.b].map(|host| host.ipv4().to_string());
    run([&pair.a, &pair.b], "bare-udp", [&server, &client], roles, bytes)
}

fn tcp(hosts: [&Host; 2], mode: &str, roles: [&str; 2], bytes: u32) -> (Output, Option<f64>) {
    run(hosts, "bare-tcp", [&format!("{}:18600", hosts[0].ipv4()), mode], roles, bytes)
}

fn run(
    [serving, calling]: [&Host; 2],
    program: &str,
    place: [&str; 2],
    [passive, active]: [&str; 2],
    bytes: u32,
) -> (Output, Option<f64>) {
    let command = |host: &Host, role: &str, seconds: &str| {
        let mut command = host.command(release_dir().join(program));
        command.args(place).args([role, &bytes.to_string(), seconds]);
        command
    };
    let mut server = command(serving, passive, SERVER_SECONDS).start();
    server.wait_for_line("ready");
    let mut client = command(calling, active, SECONDS).start();
    let cores = if active == "source" { meter::cores(&mut client, &server) } else { None };
    (client.succeed(), cores)
}
