//! Debian's own test programs, one end under `rfx run` and the other on the peer's device.

use std::time::Duration;

use super::connection::Role;
use super::{Case, Conditions, Device};
use crate::bed::{Bed, Ip, Machine};
use crate::{Run, wait_until};

/// A program, its arguments, and the title over its results.
type Program = (&'static str, &'static str, &'static str);

const PINGPONG: Program = ("ibv_rc_pingpong", "-c -e -s 4096 -n 100", "100 iters in");
/// These have no way to recover a lost frame.
const UNRELIABLE: [Program; 2] = [
    ("ibv_uc_pingpong", "-c -e -s 4096 -n 100", "100 iters in"),
    ("ibv_ud_pingpong", "-c -e -s 1024 -n 100", "100 iters in"),
];
const PERFTEST: [Program; 6] = [
    ("ib_send_bw", "-s 4096 -n 200", "BW average"),
    ("ib_write_bw", "-s 4096 -n 200 -Q 1", "BW average"),
    ("ib_read_bw", "-s 4096 -n 200", "BW average"),
    ("ib_atomic_bw", "-n 400", "BW average"),
    ("ib_send_lat", "-s 4096 -n 100", "t_typical"),
    ("ib_write_lat", "-s 4096 -n 100", "t_typical"),
];

/// Loss stops short of the 800 frames that every run takes. A program may exit without knowing
/// whether its last ACK arrived, and on any device that strands the other side if it did not.
const LOSSY_FRAMES: usize = 600;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for conditions in Conditions::all() {
        let perftest = if conditions.ip == Ip::V4 { &PERFTEST[..] } else { &[] };
        let unreliable = if conditions.lossy { &[] } else { &UNRELIABLE[..] };
        for &program in [PINGPONG].iter().chain(unreliable).chain(perftest) {
            // In a latency test both ends request, so one way round covers both roles.
            if program.0.ends_with("_lat") && conditions.role == Role::Requester {
                continue;
            }
            cases.push(conditions.case(program.0, move |bed| run(bed, conditions, program)));
        }
    }
    cases
}

fn run(bed: &Bed, Conditions { role, ip, lossy }: Conditions, program: Program) {
    let (client, server) = match role {
        Role::Requester => (&bed.rfx, &bed.peer),
        Role::Responder => (&bed.peer, &bed.rfx),
    };
    // Below the ephemeral ports, and different each time in case a failed run left a server.
    let port = fastrand::u16(20000..30000);
    let start = |machine: &Machine, server: &str| {
        let line = format!("{} {server}", command_line(program, &Device::of(machine, ip), port));
        let words: Vec<_> = line.split_whitespace().collect();
        machine.command(&words).start().patience(Duration::from_secs(100))
    };
    let relay = bed.relay.as_ref().filter(|_| lossy);
    if let Some(relay) = relay {
        relay.lose_at_random(LOSSY_FRAMES);
    }

    let mut serving = start(server, "");
    wait_until("the server listens", || server.listens_on(port) || !serving.is_running());
    let address = server.address(Ip::V4).or(server.address(ip)).expect("the server has an address");
    let client = start(client, &address.to_string()).wait();
    assert!(client.status.success(), "client: {client}\nserver: {}", serving.kill());
    let server = serving.succeed();

    assert!(client.stdout.contains(program.2), "the client printed no results: {client}");
    assert!(!server.stdout.contains("invalid data"), "{server}");
    if let Some(losses) = relay.map(|relay| relay.losses()) {
        assert!(!losses.contains(&0), "the relay lost only {losses:?} frames");
    }
}

fn command_line((name, arguments, _): Program, device: &Device, tcp_port: u16) -> String {
    let Device { name: device, port, gid_index, .. } = device;
    let common = format!("{name} {arguments} -d {device} -i {port} -p {tcp_port}");
    match name {
        "ibv_ud_pingpong" => format!("{common} -g {gid_index}"),
        "ibv_rc_pingpong" | "ibv_uc_pingpong" => format!("{common} -g {gid_index} -m 1024"),
        _ => format!("{common} -x {gid_index} -m 1024 -F -u 15"),
    }
}
