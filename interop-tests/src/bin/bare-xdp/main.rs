//! The benchmark's baseline: what AF_XDP does on a link with no protocol, checksum or copy of ours.
//!
//! Start `pong` or `sink` on one end; it prints `ready`. Then `ping` on the other end prints
//! `half_round_trip_us=X p99_us=Y samples=N`, where X is the median, or `source` prints
//! `frames_per_s=X gbit_per_s=Y`, counting only frames that the sink confirmed. Only queue 0 is
//! used, in copy mode.

mod socket;

use std::error::Error;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rfx_interop::{run_baseline, summarize_round_trips};
use rfx_xdp_prog::{Filter, Mode, Program, ROCE_PORT, SocketMap};
use socket::Socket;

const USAGE: &str = "usage: bare-xdp IFACE native|generic ping|pong|source|sink BYTES SECONDS";

/// Both ends answer to these, so the frames concern nobody else.
const MAC: [u8; 6] = [0x02, 0x72, 0x66, 0x78, 0x00, 0x01];
const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// The source keeps this many frames unconfirmed, and the sink confirms a batch at a time.
const WINDOW: u64 = 128;
const BATCH: u64 = 16;
/// As long as a RoCEv2 ACK.
const CONFIRMATION_BYTES: usize = 62;
const MAX_BYTES: usize = 16384;
const MAX_SAMPLES: usize = 1 << 22;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    run_baseline("bare-xdp", run)
}

fn run(arguments: &[String]) -> Result {
    let [interface, mode, role, bytes, seconds] = arguments else { return Err(USAGE.into()) };
    let mode = match mode.as_str() {
        "native" => Mode::Native,
        "generic" => Mode::Generic,
        _ => return Err(USAGE.into()),
    };
    let role = match role.as_str() {
        "ping" => ping,
        "pong" => pong,
        "source" => source,
        "sink" => sink,
        _ => return Err(USAGE.into()),
    };
    let headers = headers();
    let bytes = (bytes.parse().ok())
        .filter(|bytes| (headers.len()..=MAX_BYTES).contains(bytes))
        .ok_or(format!("BYTES must be from {} to {MAX_BYTES}", headers.len()))?;
    let duration = (seconds.parse().ok())
        .and_then(|seconds| Duration::try_from_secs_f32(seconds).ok())
        .ok_or(USAGE)?;

    let failed = |error| format!("cannot use AF_XDP on {interface:?}: {error}");
    let index = socket::interface_index(interface).map_err(failed)?;
    let mut socket = Socket::open(index, &headers, bytes).map_err(failed)?;
    let attach = || {
        let sockets = SocketMap::new(1)?;
        sockets.insert(0, socket.as_fd())?;
        let filter =
            Filter { mac: MAC, addresses: vec![ADDRESS.into()], vlan: 0, qpns: 0..=u32::MAX };
        Program::load(&filter, &sockets)?.attach_in(mode, index)
    };
    let _attachment = attach().map_err(failed)?;
    role(&mut socket, bytes, Instant::now().checked_add(duration).ok_or(USAGE)?)
}

/// Just enough of Ethernet, IPv4 and UDP for the steering program.
fn headers() -> Vec<u8> {
    let ipv4 = [0x08, 0x00, 0x45, 0, 0, 0, 0, 0, 0, 0, 1, 17, 0, 0];
    let udp = [0, ROCE_PORT, 0, 0].map(u16::to_be_bytes);
    [&MAC[..], &MAC, &ipv4, &ADDRESS.octets(), &ADDRESS.octets(), udp.as_flattened()].concat()
}

fn ping(socket: &mut Socket, bytes: usize, end: Instant) -> Result {
    let mut samples = Vec::with_capacity(MAX_SAMPLES);
    'run: while samples.len() < MAX_SAMPLES {
        let start = Instant::now();
        if start >= end {
            break;
        }
        socket.send(1, bytes)?;
        while socket.receive() == 0 {
            if Instant::now() >= end {
                break 'run;
            }
        }
        samples.push(start.elapsed());
    }
    println!("{}", summarize_round_trips(&mut samples).ok_or("no reply: is `pong` running?")?);
    Ok(())
}

fn pong(socket: &mut Socket, bytes: usize, end: Instant) -> Result {
    println!("ready");
    while Instant::now() < end {
        if socket.receive() > 0 {
            socket.send(1, bytes)?;
        }
    }
    Ok(())
}

fn source(socket: &mut Socket, bytes: usize, end: Instant) -> Result {
    let start = Instant::now();
    let (mut sent, mut confirmed) = (0, 0);
    while Instant::now() < end {
        confirmed += BATCH * socket.receive();
        if sent < confirmed + WINDOW {
            socket.send(BATCH, bytes)?;
            sent += BATCH;
        }
    }
    if confirmed == 0 {
        return Err("no confirmation: is `sink` running, and does the MTU fit the frames?".into());
    }
    let rate = confirmed as f64 / start.elapsed().as_secs_f64();
    println!("frames_per_s={rate:.0} gbit_per_s={:.3}", rate * bytes as f64 * 8e-9);
    Ok(())
}

fn sink(socket: &mut Socket, _bytes: usize, end: Instant) -> Result {
    println!("ready");
    let mut unconfirmed = 0;
    while Instant::now() < end {
        unconfirmed += socket.receive();
        while unconfirmed >= BATCH {
            socket.send(1, CONFIRMATION_BYTES)?;
            unconfirmed -= BATCH;
        }
    }
    Ok(())
}
