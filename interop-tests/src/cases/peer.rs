//! Drives the C program in `peer/`, and keeps a model of what its memory should hold.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;
use std::time::Duration;

use super::verbs::Status;
use crate::bed::{Ip, Machine};
use crate::{Process, Run};

/// How long to wait for a completion or an arrival that is due.
pub(super) const DUE: Duration = Duration::from_secs(30);

/// Bytes on both sides of each buffer that nothing may touch.
const GUARD: usize = 64;

/// Bytes of a peer's memory.
pub(super) type Span = Range<usize>;

/// The device that has a machine's address.
#[derive(Clone, Debug)]
pub struct Device {
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// The port that has the address.
    pub port: u64,
    /// The address's index in the GID table.
    pub gid_index: u64,
    /// The active MTU in bytes.
    pub mtu: usize,
    /// The vendor's id and its part number.
    pub model: (u64, u64),
}

impl Device {
    /// Looks on `machine` for the device with its address of version `ip`.
    pub fn of(machine: &Machine, ip: Ip) -> Self {
        let mut peer = Peer::start(machine, ip);
        peer.process.succeed();
        peer.device.clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Completion {
    pub id: u64,
    pub status: Status,
    pub opcode: u64,
    pub length: usize,
    pub immediate: u32,
}

#[derive(Debug)]
pub(super) struct Peer {
    pub process: Process,
    pub device: Device,
    pub gid: Ipv6Addr,
    /// The key to all of memory, with every right.
    pub rkey: u64,
    base: u64,
    expected: Vec<u8>,
}

impl Peer {
    pub(super) fn start(machine: &Machine, ip: Ip) -> Self {
        let gid = match machine.address(ip).expect("the machine has no such address") {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let mut process = machine.peer_command().start();
        process.send_line(&format!("open {gid}"));
        let reply = process.wait_for_line("ok ");
        let (name, rest) = reply[3..].split_once(' ').expect("a short reply to open");
        let [port, gid_index, mtu, vendor, part, base, rkey] = numbers(rest)[..] else {
            panic!("a strange reply to open: {reply}");
        };
        let (name, mtu) = (name.to_owned(), mtu as usize);
        let device = Device { name, port, gid_index, mtu, model: (vendor, part) };
        Self { process, device, gid, rkey, base, expected: Vec::new() }
    }

    /// Runs a command whose reply is `N` numbers.
    #[track_caller]
    pub(super) fn ask<const N: usize>(&mut self, command: &str) -> [u64; N] {
        self.try_ask(command).unwrap_or_else(|| panic!("`{command}` yielded nothing"))
    }

    /// Runs a command whose reply is `N` numbers or none.
    #[track_caller]
    pub(super) fn try_ask<const N: usize>(&mut self, command: &str) -> Option<[u64; N]> {
        self.process.send_line(command);
        numbers(&self.process.wait_for_line("ok")[2..]).try_into().ok()
    }

    /// Runs a command whose reply is empty.
    #[track_caller]
    pub(super) fn tell(&mut self, command: &str) {
        self.ask::<0>(command);
    }

    /// Replaces the QP and frees all buffers. Returns the new QP's number.
    pub(super) fn renew(&mut self) -> u64 {
        self.expected.clear();
        self.ask::<1>("create")[0]
    }

    pub(super) fn poll_send(&mut self, limit: Duration) -> Option<Completion> {
        self.poll("poll_send", limit)
    }

    pub(super) fn poll_recv(&mut self, limit: Duration) -> Option<Completion> {
        self.poll("poll_recv", limit)
    }

    fn poll(&mut self, command: &str, limit: Duration) -> Option<Completion> {
        let [id, status, opcode, length, immediate] =
            self.try_ask(&format!("{command} {}", limit.as_millis()))?;
        let (length, immediate) = (length as usize, immediate as u32);
        Some(Completion { id, status: status.into(), opcode, length, immediate })
    }

    /// A fresh, aligned buffer of random bytes between guards.
    pub(super) fn allocate(&mut self, length: usize) -> Span {
        let start = self.expected.len();
        let end = start + GUARD + length.next_multiple_of(8) + GUARD;
        self.expected.resize(end, 0);
        self.scramble(&(start..end));
        start + GUARD..start + GUARD + length
    }

    /// Overwrites `span` with random bytes, which also makes it known again after a failure.
    pub(super) fn scramble(&mut self, span: &Span) {
        let mut state = fastrand::u64(..);
        self.tell(&format!("fill {} {} {state}", span.start, span.len()));
        self.expected[span.clone()].fill_with(|| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            state.to_be_bytes()[0]
        });
    }

    /// Registers just `span`, with `access`, and returns its key.
    pub(super) fn register(&mut self, span: &Span, access: u32) -> u64 {
        self.ask::<1>(&format!("register {} {} {access}", span.start, span.len()))[0]
    }

    /// The virtual address of `span`.
    pub(super) fn address(&self, span: &Span) -> u64 {
        self.base + span.start as u64
    }

    /// What `span` should hold.
    pub(super) fn bytes(&self, span: &Span) -> Vec<u8> {
        self.expected[span.clone()].to_vec()
    }

    /// Notes that `span` should now hold `bytes`.
    pub(super) fn expect(&mut self, span: &Span, bytes: &[u8]) {
        self.expected[span.clone()].copy_from_slice(bytes);
    }

    /// Panics unless every buffer and guard holds what it should.
    #[track_caller]
    pub(super) fn verify(&mut self, role: &str) {
        let (mut good, mut bad) = (0, self.expected.len());
        if self.agrees_up_to(bad) {
            return;
        }
        while bad - good > 1 {
            let middle = good.midpoint(bad);
            *if self.agrees_up_to(middle) { &mut good } else { &mut bad } = middle;
        }
        panic!("the {role}'s memory is wrong at offset {good}");
    }

    pub(super) fn is_as_expected(&mut self) -> bool {
        self.agrees_up_to(self.expected.len())
    }

    fn agrees_up_to(&mut self, end: usize) -> bool {
        let fnv1a = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100000001b3);
        let digest = self.expected[..end].iter().fold(0xcbf29ce484222325, fnv1a);
        self.ask(&format!("digest 0 {end}")) == [digest]
    }
}

impl Drop for Peer {
    /// Lets the program end by itself: killing one ssh session can abort the next one on the same
    /// connection.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.process.wait();
        }
    }
}

fn numbers(text: &str) -> Vec<u64> {
    let parse = |word: &str| word.parse().unwrap_or_else(|_| panic!("a strange reply: {text}"));
    text.split_whitespace().map(parse).collect()
}
