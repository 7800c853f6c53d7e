//! The benchmark's other baseline: the kernel's TCP, with `TCP_NODELAY` and self-tuning buffers.
//!
//! Start `pong` or `sink` on one end; it prints `ready`, and serves one connection. Then `ping` on
//! the other end prints `half_round_trip_us=X p99_us=Y samples=N`, or `source` prints
//! `bytes_per_s=X`, counting until the sink has read it all.

use std::error::Error;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rfx_interop::{run_baseline, summarize_round_trips};

const USAGE: &str =
    "usage: bare-tcp ADDRESS:PORT spinning|blocking ping|pong|source|sink BYTES SECONDS";

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    run_baseline("bare-tcp", run)
}

fn run(arguments: &[String]) -> Result {
    let [address, mode, role, bytes, seconds] = arguments else { return Err(USAGE.into()) };
    let spinning = match mode.as_str() {
        "spinning" => true,
        "blocking" => false,
        _ => return Err(USAGE.into()),
    };
    let (play, listens): (fn(&mut _, &mut _, _) -> _, _) = match role.as_str() {
        "ping" => (ping, false),
        "pong" => (pong, true),
        "source" => (source, false),
        "sink" => (sink, true),
        _ => return Err(USAGE.into()),
    };
    let bytes = bytes.parse().ok().filter(|bytes| (1..=1 << 24).contains(bytes)).ok_or(USAGE)?;
    let duration = Duration::try_from_secs_f32(seconds.parse().map_err(|_| USAGE)?)?;

    let stream = if listens {
        let listener = TcpListener::bind(address)?;
        println!("ready");
        listener.accept()?.0
    } else {
        TcpStream::connect(address)?
    };
    stream.set_nodelay(true)?;
    stream.set_nonblocking(spinning)?;
    let end = Instant::now().checked_add(duration).ok_or(USAGE)?;
    play(&mut Connection(stream), &mut vec![1; bytes][..], end)
}

/// Spins where a socket that does not block would fail.
struct Connection(TcpStream);

fn insist(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        insist(|| self.0.read(buffer))
    }
}

impl Write for Connection {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        insist(|| self.0.write(buffer))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn ping(peer: &mut Connection, message: &mut [u8], end: Instant) -> Result {
    let mut samples = Vec::with_capacity(1 << 20);
    while let start = Instant::now()
        && start < end
    {
        peer.write_all(message)?;
        peer.read_exact(message)?;
        samples.push(start.elapsed());
    }
    println!("{}", summarize_round_trips(&mut samples).ok_or("no time to measure")?);
    Ok(())
}

fn pong(peer: &mut Connection, message: &mut [u8], end: Instant) -> Result {
    while Instant::now() < end && peer.read_exact(message).is_ok() {
        peer.write_all(message)?;
    }
    Ok(())
}

fn source(peer: &mut Connection, message: &mut [u8], end: Instant) -> Result {
    let (start, mut sent) = (Instant::now(), 0);
    while Instant::now() < end {
        sent += peer.write(message)?;
    }
    peer.0.shutdown(Shutdown::Write)?;
    peer.read_exact(&mut [0])?;
    println!("bytes_per_s={:.0}", sent as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

fn sink(peer: &mut Connection, message: &mut [u8], end: Instant) -> Result {
    while Instant::now() < end {
        if peer.read(message)? == 0 {
            return Ok(peer.write_all(&[0])?);
        }
    }
    Err("the source went on for too long".into())
}
