//! One end of a link under test, and the frames that cross it.

use std::net::IpAddr;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use rfx_interop::{Host, IFACE, Pair, wait_until};
use rfx_link::{Error, Interface, Link, Links, MAX_FRAME, XdpLink, XdpUse};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

pub const ROCE_PORT: u16 = 4791;
/// QP1, for which the local link reads each frame's own destination.
pub const ANY_QPN: u32 = 1;
pub const EVERY_QPN: RangeInclusive<u32> = 0..=0xff_ffff;

/// Enough for a path MTU of 4096 behind every header.
pub const JUMBO: rfx_interop::Link = rfx_interop::Link { mtu: 4210, queues: 1 };

pub fn interface(host: &Host) -> Interface {
    host.enter(|| Interface::find(Some(IFACE))).unwrap()
}

/// Opens `name` on the calling thread's host.
pub fn open_here(name: &str) -> Result<XdpLink, Error> {
    XdpLink::open(&Interface::find(Some(name))?, EVERY_QPN, Duration::from_secs(2))
}

pub fn open(host: &Host) -> Link {
    host.enter(|| open_here(IFACE)).unwrap().into()
}

/// Opens all of a device's links on the calling thread's host.
pub fn device_here(xdp: XdpUse) -> Result<Links, Error> {
    Links::open(&Interface::find(Some(IFACE))?, xdp)
}

pub fn device(host: &Host, xdp: XdpUse) -> Links {
    host.enter(|| device_here(xdp)).unwrap()
}

/// A device with AF_XDP, unless another has that.
pub fn next_device(host: &Host) -> Links {
    host.enter(|| device_here(XdpUse::Considerate).or_else(|_| device_here(XdpUse::Never))).unwrap()
}

pub fn has_program(host: &Host) -> bool {
    host.ip(&format!("link show {IFACE}")).contains("xdp")
}

/// Takes capabilities from the calling thread alone.
pub fn give_up(lost: CapabilitySet) {
    let mut sets = capabilities(None).unwrap();
    sets.effective -= lost;
    set_capabilities(None, sets).unwrap();
}

/// A frame of `len` bytes for the RoCE port, whose payload differs by position and by `number`.
pub fn frame(mac: [u8; 6], address: IpAddr, number: usize, len: usize) -> Vec<u8> {
    let mut frame = [mac, [2; 6]].concat();
    match address {
        IpAddr::V4(address) => {
            frame.extend([0x08, 0x00, 0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 99]);
            frame.extend(address.octets());
        }
        IpAddr::V6(address) => {
            frame.extend([0x86, 0xdd, 0x60, 0, 0, 0, 0, 0, 17, 64]);
            frame.extend([0xfd; 16]);
            frame.extend(address.octets());
        }
    }
    frame.extend([number as u16, ROCE_PORT, 0, 0].map(u16::to_be_bytes).as_flattened());
    // An opcode of RC, since AF_XDP takes no datagrams.
    frame.push(0);
    frame.extend((frame.len()..len).map(|at| ((at + number) % 251) as u8));
    frame
}

/// A frame for queue pair `qpn`.
pub fn frame_to(mac: [u8; 6], address: IpAddr, qpn: u32, number: usize, len: usize) -> Vec<u8> {
    let mut frame = frame(mac, address, number, len);
    let at = if address.is_ipv4() { 47 } else { 67 };
    frame[at..at + 3].copy_from_slice(&qpn.to_be_bytes()[1..]);
    frame
}

/// Frames of `len` bytes for a queue pair of `device`, which is on `host`.
pub fn frames_to(host: &Host, device: &Links, numbers: Range<usize>, len: usize) -> Vec<Vec<u8>> {
    let qpn = device.slot.id(7);
    numbers.map(|number| frame_to(host.mac(), host.ipv4().into(), qpn, number, len)).collect()
}

/// Frames for QP1 and for multicast groups, in both IP versions.
pub fn frames_for_all(host: &Host) -> Vec<Vec<u8>> {
    let groups = [([1, 0, 0x5e, 1, 2, 3], "239.1.2.3"), ([0x33, 0x33, 0, 0, 0, 9], "ff0e::9")];
    let multicast =
        groups.map(|(mac, group)| frame_to(mac, group.parse().unwrap(), 0xff_ffff, 0, 99));
    [host.addresses().map(|address| frame_to(host.mac(), address, 1, 0, 342)), multicast].concat()
}

/// Frames of `len` bytes for `host`'s IPv4 address.
pub fn frames_for(host: &Host, numbers: Range<usize>, len: usize) -> Vec<Vec<u8>> {
    numbers.map(|number| frame(host.mac(), host.ipv4().into(), number, len)).collect()
}

/// Queues as many of `frames` as there is room for, and returns how many.
pub fn queue(link: &Link, frames: &[Vec<u8>]) -> usize {
    let mut frames = frames.iter();
    link.tx(0).transmit(ANY_QPN, MAX_FRAME, usize::MAX, &mut |buffer| {
        let frame = frames.next()?;
        buffer[..frame.len()].copy_from_slice(frame);
        Some(frame.len())
    })
}

pub fn send(link: &Link, mut frames: &[Vec<u8>]) {
    wait_until("the frames are sent", || {
        frames = &frames[queue(link, frames)..];
        link.tx(0).flush() && frames.is_empty()
    });
}

/// Waits for `count` frames, and returns them with any others that came.
pub fn receive(link: &Link, count: usize) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    wait_until("the frames arrive", || {
        link.control().attend();
        while link.rx().receive(&mut |frame| frames.push(frame.to_vec())).unwrap() > 0 {}
        frames.len() >= count
    });
    frames
}

/// Asserts that `frames` cross exact and in order.
#[track_caller]
pub fn assert_cross(from: &Link, to: &Link, frames: &[Vec<u8>]) {
    // Few enough for the smallest ring, and out of step with any power of two.
    for burst in frames.chunks(29) {
        send(from, burst);
        assert!(receive(to, burst.len()) == burst, "a burst from {} bytes on", burst[0].len());
    }
}

/// How many of the link's descriptors poll readable.
pub fn readable(link: &Link) -> usize {
    let descriptors =
        [link.control().frame_descriptors(), Vec::from_iter(link.control().attention_descriptor())]
            .concat();
    let mut requests: Vec<_> =
        descriptors.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    poll(&mut requests, Some(&Timespec::default())).unwrap()
}

/// A pair of hosts with a link open on each.
pub fn linked(settings: rfx_interop::Link) -> (Pair, Link, Link) {
    let pair = Pair::with(settings);
    let (a, b) = (open(&pair.a), open(&pair.b));
    (pair, a, b)
}
