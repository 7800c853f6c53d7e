//! The UDP link's baseline: connected sockets with segmentation offload, and no protocol but a window.
//!
//! Start `pong` or `sink` on the server; it prints `ready`. Then `ping` on the client prints
//! `half_round_trip_us=X p99_us=Y samples=N`, or `source` prints `bytes_per_s=X`, counting what the
//! sink has confirmed. Both ends spin, and the sink copies each byte once.

use std::error::Error;
use std::hint::black_box;
use std::net::{Ipv4Addr, UdpSocket};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rfx_interop::{run_baseline, set_option, summarize_round_trips};

const USAGE: &str = "usage: bare-udp SERVER CLIENT ping|pong|source|sink BYTES SECONDS";
const PORT: u16 = 18601;

/// The most bytes and segments in one call.
const BATCH: usize = 65_000;
const SEGMENTS: usize = 64;
/// The bytes that may be unconfirmed, and how many the sink confirms at a time.
const WINDOW: u64 = 1 << 20;
const REPORT: u64 = WINDOW / 4;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    run_baseline("bare-udp", run)
}

fn run(arguments: &[String]) -> Result {
    let [server, client, role, bytes, seconds] = arguments else { return Err(USAGE.into()) };
    let (server, client): (Ipv4Addr, Ipv4Addr) = (server.parse()?, client.parse()?);
    let (play, serves): (fn(&_, _, _) -> _, _) = match role.as_str() {
        "ping" => (ping, false),
        "pong" => (pong, true),
        "source" => (source, false),
        "sink" => (sink, true),
        _ => return Err(USAGE.into()),
    };
    let bytes = bytes.parse().ok().filter(|bytes| (1..=BATCH).contains(bytes)).ok_or(USAGE)?;
    let duration = Duration::try_from_secs_f32(seconds.parse().map_err(|_| USAGE)?)?;

    let (ours, peers) = if serves { (server, client) } else { (client, server) };
    let socket = UdpSocket::bind((ours, PORT))?;
    socket.connect((peers, PORT))?;
    socket.set_nonblocking(true)?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, 4 << 20)?;
    if serves {
        println!("ready");
    }
    play(&socket, bytes, Instant::now().checked_add(duration).ok_or(USAGE)?)
}

/// Spins until a datagram comes, and returns its length, or `None` at `end`.
fn receive(socket: &UdpSocket, buffer: &mut [u8], end: Instant) -> Option<usize> {
    while Instant::now() < end {
        if let Ok(len) = socket.recv(buffer) {
            return Some(len);
        }
    }
    None
}

fn ping(socket: &UdpSocket, bytes: usize, end: Instant) -> Result {
    let (mut samples, mut message) = (Vec::with_capacity(1 << 20), vec![1; bytes]);
    loop {
        let start = Instant::now();
        socket.send(&message)?;
        let Some(_) = receive(socket, &mut message, end) else { break };
        samples.push(start.elapsed());
    }
    println!("{}", summarize_round_trips(&mut samples).ok_or("no echo came")?);
    Ok(())
}

fn pong(socket: &UdpSocket, bytes: usize, end: Instant) -> Result {
    let mut message = vec![0; bytes];
    while let Some(len) = receive(socket, &mut message, end) {
        // The client may have gone.
        let _ = socket.send(&message[..len]);
    }
    Ok(())
}

fn source(socket: &UdpSocket, segment: usize, end: Instant) -> Result {
    set_option(socket, libc::SOL_UDP, libc::UDP_SEGMENT, segment as i32)?;
    let batch = vec![1; SEGMENTS.min(BATCH / segment) * segment];
    let (start, mut sent, mut confirmed) = (Instant::now(), 0, [0; 8]);
    while Instant::now() < end {
        if sent - u64::from_ne_bytes(confirmed) >= WINDOW {
            receive(socket, &mut confirmed, end);
        } else {
            sent += socket.send(&batch).unwrap_or(0) as u64;
        }
    }
    let rate = u64::from_ne_bytes(confirmed) as f64 / start.elapsed().as_secs_f64();
    println!("bytes_per_s={rate:.0}");
    Ok(())
}

fn sink(socket: &UdpSocket, _: usize, end: Instant) -> Result {
    set_option(socket, libc::SOL_UDP, libc::UDP_GRO, 1)?;
    let (mut buffer, mut memory) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let (mut received, mut reported) = (0, 0);
    while let Some(len) = receive(socket, &mut buffer, end) {
        black_box(&mut memory)[..len].copy_from_slice(&buffer[..len]);
        received += len as u64;
        if received - reported >= REPORT {
            reported = received;
            let _ = socket.send(&received.to_ne_bytes());
        }
    }
    Ok(())
}
