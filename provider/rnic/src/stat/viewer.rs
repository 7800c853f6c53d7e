//! Finds the devices of this network namespace, and asks them all at once.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rfx_link::Private;
use rfx_link::descriptors::read_file;
use rfx_wire::UDP_PORT;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::{Request, SOCKETS};
use crate::sys;

/// How much longer than the measurement a device may take.
const PATIENCE: Duration = Duration::from_secs(3);
/// The same for a process that is seen to be stopped. A tracer stops one for less.
const GLANCE: Duration = Duration::from_millis(100);
const LONGEST_ANSWER: usize = 1 << 20;

/// What the devices of a network namespace have said.
#[derive(Debug, Default)]
pub struct Answers {
    /// One for each that was asked.
    pub answers: Vec<Answer>,
    /// How many belong to other users.
    pub hidden: usize,
}

/// What one device has said.
#[derive(Debug)]
pub struct Answer {
    /// The process and its user, by the kernel's word. `None` if it took no call.
    pub process: Option<(i32, u32)>,
    /// A [`Snapshot`](super::Snapshot) in JSON. The error is `TimedOut` if the device was silent, and
    /// `ConnectionAborted` if it hung up.
    pub line: io::Result<Vec<u8>>,
}

/// Has the devices of `pids`, or all if there are none, measure for `length`.
pub fn ask_all(pids: &[i32], length: Duration) -> io::Result<Answers> {
    let (names, owners) = (socket_names()?, link_owners()?);
    let request = Request { milliseconds: length.as_millis() as u32 };
    let request = serde_json::to_string(&request)? + "\n";
    let (mut all, mut asked) = (Answers::default(), Vec::new());
    for name in names {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = Private::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
        })?;
        let (pid, uid) = match call(&socket, &name) {
            Ok(process) => process,
            Err(error) if error == Errno::CONNREFUSED || !pids.is_empty() => continue,
            Err(error) => {
                let line = Err(io::Error::other(format!("cannot connect to @{name}: {error}")));
                all.answers.push(Answer { process: None, line });
                continue;
            }
        };
        // Anybody can listen on such a name, but a real device also has a link.
        if !owners.contains(&uid) || !(pids.is_empty() || pids.contains(&pid)) {
        } else if !(geteuid().is_root() || geteuid().as_raw() == uid) {
            all.hidden += 1;
        } else {
            // If it fails, so does reading.
            let _ = net::send(&socket, request.as_bytes(), SendFlags::NOSIGNAL);
            asked.push((socket, (pid, uid)));
        }
    }
    let due = Instant::now() + length;
    all.answers.extend(asked.into_iter().map(|(socket, process)| Answer {
        process: Some(process),
        line: read_line(&socket, process.0, due),
    }));
    Ok(all)
}

fn table(name: &str) -> io::Result<String> {
    let path = format!("/proc/self/net/{name}");
    read_file(&path).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot read {path}: {error}; mount /proc"))
    })
}

fn socket_names() -> io::Result<BTreeSet<String>> {
    let is_ours = |name: &&str| {
        name.strip_prefix(SOCKETS).is_some_and(|rest| rest.bytes().all(|b| b.is_ascii_hexdigit()))
    };
    let table = table("unix")?;
    let names = table.lines().filter_map(|row| row.split_whitespace().nth(7)?.strip_prefix('@'));
    Ok(names.filter(is_ours).map(String::from).collect())
}

/// The users who have a packet socket, or a UDP socket on RoCEv2's port.
fn link_owners() -> io::Result<HashSet<u32>> {
    // A kernel may lack packet sockets or IPv6, and then has no such table.
    let tables = [table("udp")?, table("udp6").unwrap_or_default()];
    let port = format!(":{UDP_PORT:04X}");
    let is_roce = |row: &&str| row.split_whitespace().nth(1).is_some_and(|it| it.ends_with(&port));
    let udp = tables.iter().flat_map(|table| table.lines()).filter(is_roce);
    let packet = table("packet").unwrap_or_default();
    Ok(udp
        .chain(packet.lines())
        .filter_map(|row| row.split_whitespace().nth(7)?.parse().ok())
        .collect())
}

/// Connects without waiting, and returns the listener's process and user.
fn call(socket: &OwnedFd, name: &str) -> Result<(i32, u32), Errno> {
    net::connect(socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    sys::peer_of(socket).ok_or(Errno::NOTCONN)
}

fn is_stopped(pid: i32) -> bool {
    let status = read_file(format!("/proc/{pid}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['T', 't']))
}

fn read_line(socket: &OwnedFd, pid: i32, due: Instant) -> io::Result<Vec<u8>> {
    let fail = |kind, why| Err(io::Error::new(kind, why));
    let (mut line, mut chunk) = (Vec::new(), vec![0; 1 << 16]);
    while !line.ends_with(b"\n") {
        // Once we give up, we take only what has come already.
        let gives_up = || due.elapsed() > PATIENCE || due.elapsed() > GLANCE && is_stopped(pid);
        match rustix::io::read(socket, &mut chunk[..]) {
            Ok(_) if line.len() > LONGEST_ANSWER => {
                return fail(ErrorKind::InvalidData, "its answer is too long");
            }
            Ok(len @ 1..) => line.extend(&chunk[..len]),
            Err(Errno::AGAIN) if gives_up() => {
                return fail(ErrorKind::TimedOut, "it did not answer in time; is it stopped?");
            }
            Err(Errno::AGAIN) => {
                _ = poll(
                    &mut [PollFd::new(socket, PollFlags::IN)],
                    (GLANCE / 4).try_into().ok().as_ref(),
                )
            }
            _ => {
                return fail(
                    ErrorKind::ConnectionAborted,
                    "it closed its device, refused us, or has eight viewers already",
                );
            }
        }
    }
    Ok(line)
}
