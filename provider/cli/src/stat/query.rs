//! Finds the devices of this network namespace, and asks them all at once.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fs, mem};

use rfx_rnic::stat::{Request, SOCKETS, Snapshot};
use rfx_wire::UDP_PORT;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde::Serialize;
use serde_json::Value;

use crate::exit::Failure;
use crate::words::tame;

/// How much longer than the measurement a device may take.
const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_ANSWER: usize = 1 << 20;

#[derive(Debug, Default, Serialize)]
pub struct Survey {
    version: u32,
    pub devices: Vec<Device>,
    pub unanswered: Vec<Unanswered>,
    /// How many devices belong to other users.
    pub hidden: usize,
}

/// The process and the user are the kernel's word, and the rest is the device's.
#[derive(Debug, Serialize)]
pub struct Device {
    pub pid: i32,
    pub uid: u32,
    #[serde(flatten)]
    pub snapshot: Snapshot,
}

#[derive(Debug, Serialize)]
pub struct Unanswered {
    pub pid: Option<i32>,
    pub problem: String,
}

impl Survey {
    /// Measures the devices of `pids`, or all if there are none, for `length`.
    pub fn take(pids: &[i32], length: Duration) -> Result<Self, Failure> {
        let mut survey = Self { version: 1, ..Self::default() };
        let (names, owners) = (socket_names()?, link_owners()?);
        let request = Request { milliseconds: length.as_millis() as u32 };
        let request = serde_json::to_string(&request)? + "\n";
        let mut asked = Vec::new();
        for name in names {
            let (mut socket, pid, uid) = match call(&name) {
                Ok(call) => call,
                Err(error) if error == Errno::CONNREFUSED || !pids.is_empty() => continue,
                Err(error) => {
                    survey.note(None, format!("cannot connect to @{name}: {error}"));
                    continue;
                }
            };
            // Anybody can listen on such a name, but a real device also has a link.
            if !owners.contains(&uid) || !(pids.is_empty() || pids.contains(&pid)) {
            } else if !(geteuid().is_root() || geteuid().as_raw() == uid) {
                survey.hidden += 1;
            } else {
                // If it fails, so does reading.
                let _ = socket.write_all(request.as_bytes());
                asked.push((socket, pid, uid));
            }
        }
        let deadline = Instant::now() + length + PATIENCE;
        for (socket, pid, uid) in asked {
            match read_answer(socket, deadline) {
                Ok(snapshot) => survey.devices.push(Device { pid, uid, snapshot }),
                Err(error) => survey.note(Some(pid), tame(&error.to_string())),
            }
        }
        survey.devices.sort_by_key(|device| (device.pid, device.snapshot.slot));
        Ok(survey)
    }

    fn note(&mut self, pid: Option<i32>, problem: String) {
        self.unanswered.push(Unanswered { pid, problem });
    }
}

fn table(name: &str) -> Result<String, Failure> {
    let path = format!("/proc/self/net/{name}");
    let bytes =
        fs::read(&path).map_err(|error| format!("cannot read {path}: {error}; mount /proc"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn socket_names() -> Result<BTreeSet<String>, Failure> {
    let is_ours = |name: &&str| {
        name.strip_prefix(SOCKETS).is_some_and(|rest| rest.bytes().all(|b| b.is_ascii_hexdigit()))
    };
    let table = table("unix")?;
    let names = table.lines().filter_map(|row| row.split_whitespace().nth(7)?.strip_prefix('@'));
    Ok(names.filter(is_ours).map(String::from).collect())
}

/// The users who have a packet socket, or a UDP socket on RoCEv2's port.
fn link_owners() -> Result<HashSet<u32>, Failure> {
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
fn call(name: &str) -> Result<(UnixStream, i32, u32), Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    let (pid, uid) = rfx_rnic::stat::peer_of(&socket).ok_or(Errno::NOTCONN)?;
    Ok((socket.into(), pid, uid))
}

fn read_answer(mut socket: UnixStream, deadline: Instant) -> io::Result<Snapshot> {
    let fail = |why| Err(io::Error::other(why));
    let (mut answer, mut chunk) = (Vec::new(), vec![0; 1 << 16]);
    socket.set_nonblocking(false)?;
    while !answer.ends_with(b"\n") {
        // Past the deadline, take only what has come already.
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            socket.set_nonblocking(true)
        } else {
            socket.set_read_timeout(Some(left))
        }?;
        match socket.read(&mut chunk).map_err(|error| error.kind()) {
            Ok(_) if answer.len() > LONGEST_ANSWER => return fail("its answer is too long"),
            Ok(len @ 1..) => answer.extend(&chunk[..len]),
            Err(ErrorKind::Interrupted) => {}
            Err(ErrorKind::WouldBlock) => return fail("it did not answer in time; is it stopped?"),
            _ => return fail("it closed its device, refused us, or has eight viewers already"),
        }
    }
    let mut answer = serde_json::from_slice(&answer)?;
    tame_all(&mut answer);
    let mut snapshot: Snapshot = serde_json::from_value(answer)?;
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    snapshot.counters.retain(|name, _| !name.is_empty() && name.bytes().all(is_plain));
    Ok(snapshot)
}

fn tame_all(value: &mut Value) {
    match value {
        Value::String(text) => *text = tame(&mem::take(text)),
        Value::Array(items) => items.iter_mut().for_each(tame_all),
        Value::Object(members) => members.values_mut().for_each(tame_all),
        _ => {}
    }
}
