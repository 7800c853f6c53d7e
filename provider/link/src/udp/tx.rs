//! Frames on their way out. A run of equally long ones for one host goes as one segmented datagram.
//!
//! Each frame is built so that its UDP payload lands right behind the one before, and the kernel
//! copies a run in one piece.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rfx_wire::{Envelope, Restamper, UDP_PORT};

use super::messages::{self, BATCH, Outgoing, Route};
use super::socket::UdpSocket;
use crate::sync::Mutex;
use crate::{
    Backlog, Build, MANAGEMENT_QP, MAX_DATAGRAM, MAX_FRAME, MAX_SEGMENTS, MAX_TX_QUEUES, Slot,
    TxQueue,
};

/// The bytes that can wait.
const CAPACITY: usize = 256 << 10;
/// More than any frame has ahead of its UDP payload.
const HEADERS: usize = 80;
/// The refusal to segment may have been for one peer alone, so it is tried again.
const REFUSAL_LASTS: Duration = Duration::from_secs(1);

/// Which ports a socket's frames go to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Port {
    /// To 4791, with the ICRC that fits the headers which the kernel writes.
    Roce,
    /// To the port that the frame names as its source, with the ICRC as it is.
    Offload,
}

pub struct Sender {
    socket: Arc<UdpSocket>,
    outbox: Mutex<Outbox>,
    /// Frames are waiting or being sent. It changes under the lock.
    pending: AtomicBool,
}

struct Outbox {
    port: Port,
    /// It is empty until the first frame, since most queues never have one.
    bytes: Vec<u8>,
    runs: VecDeque<Run>,
    /// The headers of the last run's first frame, while more can join that run.
    open: ArrayVec<u8, HEADERS>,
    /// The slot of the process that the last frames were for, if that is known.
    slot: Option<u8>,
    segmentation: Segmentation,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Segmentation {
    Works,
    /// A run was refused. That has other causes too, so its first frame is being tried alone.
    Doubted,
    /// As on some interfaces, and under IPsec.
    Refused(Instant),
    Unwanted,
}

/// Frames that go in one message.
#[derive(Clone)]
struct Run {
    route: Route,
    payloads: Range<usize>,
    /// The length of every payload but the last, which is no longer.
    segment: usize,
    /// Its ICRCs fit the IDs that the kernel gives the segments.
    is_numbered: bool,
}

impl Sender {
    /// A queue for each of the device's senders.
    pub fn all(socket: &Arc<UdpSocket>, port: Port) -> [Arc<Self>; MAX_TX_QUEUES] {
        [(); _].map(|()| {
            let segmentation =
                if socket.may_segment { Segmentation::Works } else { Segmentation::Unwanted };
            let outbox = Mutex::new(Outbox { segmentation, ..Outbox::new(port) });
            Arc::new(Self { socket: socket.clone(), outbox, pending: false.into() })
        })
    }

    /// Waits for any other sender, so that the caller's frames are out when this returns true.
    fn send(&self) -> bool {
        let outbox = &mut *self.outbox.lock();
        outbox.open.clear();
        while !outbox.runs.is_empty() {
            let outcome = messages::send(self.socket.as_fd(), self.socket.interface, outbox.next());
            match outcome.map_err(|error| error.raw_os_error()) {
                Ok(sent) => outbox.on_sent(sent),
                Err(Some(libc::EAGAIN | libc::EINTR)) => return false,
                Err(code) => {
                    _ = self.socket.unsent.fetch_add(outbox.on_refusal(code) as u64, Relaxed)
                }
            }
        }
        self.pending.store(false, Release);
        true
    }
}

impl TxQueue for Sender {
    fn transmit(&self, qpn: u32, max_len: usize, limit: usize, build: Build) -> usize {
        let outbox = &mut *self.outbox.lock();
        outbox.address(qpn);
        let mut queued = 0;
        while queued < limit && outbox.push(max_len.max(MAX_FRAME), build) {
            queued += 1;
        }
        self.pending.store(!outbox.runs.is_empty(), Release);
        queued
    }

    fn backlog(&self) -> Option<Backlog> {
        let outbox = self.outbox.lock();
        let frames = outbox.runs.iter().map(Run::frames).sum();
        Some(Backlog { frames, room: frames + (CAPACITY - outbox.end()) / MAX_FRAME })
    }

    fn flush(&self) -> bool {
        !self.pending.load(Acquire) || self.send()
    }
}

impl Outbox {
    fn new(port: Port) -> Self {
        let (bytes, runs, open) = Default::default();
        Self { port, bytes, runs, open, slot: None, segmentation: Segmentation::Works }
    }

    /// The next frames are for `qpn`. Its kernel gives a whole datagram to one process.
    fn address(&mut self, qpn: u32) {
        let slot = (qpn != MANAGEMENT_QP).then(|| Slot::of(qpn));
        if std::mem::replace(&mut self.slot, slot) != slot || slot.is_none() {
            self.open.clear();
        }
        if matches!(self.segmentation, Segmentation::Refused(at) if at.elapsed() > REFUSAL_LASTS) {
            self.segmentation = Segmentation::Works;
        }
    }

    fn end(&self) -> usize {
        self.runs.back().map_or(HEADERS, |run| run.payloads.end)
    }

    /// Returns false if there is no room, or `build` has no frame.
    fn push(&mut self, max_len: usize, build: Build) -> bool {
        let end = self.end();
        if end + max_len > CAPACITY {
            return false;
        }
        self.bytes.resize(CAPACITY, 0);
        // The frame's headers overwrite the end of the payload before it, which is then put back.
        let overwritten: [u8; HEADERS] =
            *self.bytes[..end].last_chunk().expect("there is headroom");
        let start = end - self.open.len();
        let len = build(&mut self.bytes[start..start + max_len]);
        len.inspect(|len| self.add(start..start + len));
        self.bytes[end - HEADERS..end].copy_from_slice(&overwritten);
        len.is_some()
    }

    fn add(&mut self, frame: Range<usize>) {
        let Self { bytes, runs, open, .. } = self;
        // The same headers mean the same way, and the same length.
        match runs.back_mut() {
            Some(run) if !open.is_empty() && bytes[frame.clone()].starts_with(open) => {
                run.payloads.end = frame.end;
                if run.is_full() {
                    open.clear();
                }
            }
            _ => self.add_unlike(frame),
        }
    }

    /// Adds a frame that starts a run, or is the short last one of its run.
    fn add_unlike(&mut self, frame: Range<usize>) {
        let (end, was_open) = (self.end(), !self.open.is_empty());
        self.open.clear();
        let bytes = &self.bytes[frame.clone()];
        // No socket sends what is not IP, so that is lost as on a wire.
        let Some(envelope) = Envelope::of(bytes).filter(|it| !it.ip.is_roce_v1()) else { return };
        let (headers, payload) = bytes.split_at(envelope.packet_offset());
        let (len, route) = (payload.len(), self.port.route(&envelope));
        let is_true_to_port = self.port == Port::Offload || envelope.source_port == UDP_PORT;
        let may_segment = is_true_to_port && self.segmentation == Segmentation::Works;
        let joins =
            |run: &&mut Run| was_open && may_segment && run.route == route && len <= run.segment;
        if let Some(run) = self.runs.back_mut().filter(joins) {
            run.payloads.end += len;
        } else {
            self.open.extend(headers.iter().copied().filter(|_| may_segment));
            let payloads = end..end + len;
            self.runs.push_back(Run { route, payloads, segment: len, is_numbered: false });
        }
        if frame.end != end + len {
            self.bytes.copy_within(frame.end - len..frame.end, end);
        }
        if !is_true_to_port {
            let payload = &mut self.bytes[end..end + len];
            Restamper::of_source_port(len).flip(payload, envelope.source_port ^ UDP_PORT);
        }
    }

    /// The messages for one system call.
    fn next(&mut self) -> impl Iterator<Item = Outgoing<'_>> {
        if self.port == Port::Roce {
            self.runs
                .iter_mut()
                .take(BATCH)
                .for_each(|run| run.set_numbered(true, &mut self.bytes));
        }
        let message = |run: &Run| Outgoing {
            route: run.route,
            payloads: &self.bytes[run.payloads.clone()],
            segment: run.segment,
        };
        self.runs.iter().take(BATCH).map(message)
    }

    fn on_sent(&mut self, runs: usize) {
        self.runs.drain(..runs);
        if self.segmentation == Segmentation::Doubted {
            self.segmentation = Segmentation::Refused(Instant::now());
        }
    }

    /// The kernel has refused the first run. Returns how many frames are lost.
    fn on_refusal(&mut self, code: Option<i32>) -> usize {
        let Some(mut run) = self.runs.pop_front() else { return 0 };
        if run.frames() == 1 || !matches!(code, Some(libc::EIO | libc::EINVAL | libc::EOPNOTSUPP)) {
            if self.segmentation == Segmentation::Doubted {
                self.segmentation = Segmentation::Works;
            }
            return run.frames();
        }
        run.set_numbered(false, &mut self.bytes);
        for start in run.payloads.clone().step_by(run.segment).rev() {
            let payloads = start..run.payloads.end.min(start + run.segment);
            self.runs.push_front(Run { payloads, ..run.clone() });
        }
        self.segmentation = Segmentation::Doubted;
        0
    }
}

impl Port {
    fn route(self, envelope: &Envelope) -> Route {
        let &Envelope { ip, traffic_class, hop_limit, source_port, .. } = envelope;
        let port = if self == Self::Roce { UDP_PORT } else { source_port };
        Route {
            local: ip.source(),
            remote: (ip.destination(), port).into(),
            traffic_class,
            hop_limit,
        }
    }
}

impl Run {
    fn frames(&self) -> usize {
        self.payloads.len().div_ceil(self.segment)
    }

    fn is_full(&self) -> bool {
        self.payloads.len() + self.segment > MAX_DATAGRAM.min(MAX_SEGMENTS * self.segment)
    }

    /// The kernel gives the segments of an IPv4 datagram the IDs from 0 up. Each frame was built with 0.
    fn set_numbered(&mut self, is_numbered: bool, bytes: &mut [u8]) {
        let was_numbered = std::mem::replace(&mut self.is_numbered, is_numbered);
        if was_numbered == is_numbered || self.route.local.is_ipv6() || self.frames() == 1 {
            return;
        }
        let whole = Restamper::of_id(self.segment);
        for (id, payload) in (0..).zip(bytes[self.payloads.clone()].chunks_mut(self.segment)) {
            let is_whole = payload.len() == self.segment;
            if is_whole { whole } else { Restamper::of_id(payload.len()) }.flip(payload, id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use rfx_wire::Ip;

    use super::*;

    /// `kind` chooses among IP versions, hosts, tags and source ports.
    fn envelope(kind: u8, id: u16) -> Envelope {
        let host = 2 + (kind & 1);
        let v6 = |host: u8| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into());
        let [source, destination] = [1, host].map(|host| Ipv4Addr::new(192, 0, 2, host));
        Envelope {
            source_mac: [2; 6],
            destination_mac: [4; 6],
            vlan: (kind & 2 != 0).then_some(5),
            ip: match kind & 4 {
                0 => Ip::V4 { source, destination, id, dont_fragment: true },
                _ => Ip::V6 { source: v6(1), destination: v6(host), flow_label: 0 },
            },
            traffic_class: 2,
            hop_limit: 64,
            source_port: if kind & 24 == 24 { 0xc123 } else { UDP_PORT },
            udp_checksum: 0,
        }
    }

    fn seal(envelope: &Envelope, (fill, len): (u8, usize), frame: &mut [u8]) -> usize {
        frame[envelope.packet_offset()..][..len].fill(fill);
        envelope.seal(frame, len)
    }

    #[test]
    fn each_payload_leaves_in_order_with_the_icrc_of_the_kernels_headers() {
        let (mut random, mut longest_run) = (fastrand::Rng::with_seed(4791), 0);
        for round in 0..300 {
            let (mut outbox, mut frames) = (Outbox::new(Port::Roce), VecDeque::new());
            let (mut kind, mut len) = (0, 12);
            loop {
                kind = if random.u8(..30) == 0 { random.u8(..32) } else { kind };
                len = if random.u8(..30) == 0 { 4 * random.usize(3..1030) } else { len };
                let packet = (random.u8(..), len);
                // A path may write into the buffer, and then find that it has nothing to send.
                outbox.push(MAX_FRAME, &mut |frame| (frame.fill(0xee), None).1);
                if !outbox.push(MAX_FRAME, &mut |it| Some(seal(&envelope(kind, 0), packet, it))) {
                    break;
                }
                frames.push_back((kind, packet));
            }
            outbox.open.clear();
            while !outbox.runs.is_empty() {
                let Outgoing { route, payloads, segment } = outbox.next().next().unwrap();
                if round % 3 == 0 && payloads.len() > segment {
                    assert_eq!(outbox.on_refusal(Some(libc::EIO)), 0);
                    continue;
                }
                assert!(payloads.len() <= MAX_DATAGRAM);
                longest_run = longest_run.max(payloads.chunks(segment).count());
                for (id, payload) in (0..).zip(payloads.chunks(segment)) {
                    let (kind, packet) = frames.pop_front().unwrap();
                    assert!(envelope(kind, 0).source_port == UDP_PORT || payload == payloads);
                    let sent = Envelope { source_port: UDP_PORT, ..envelope(kind, id) };
                    let mut expected = [0; MAX_FRAME];
                    let len = seal(&sent, packet, &mut expected);
                    assert!(*payload == expected[sent.packet_offset()..len]);
                    assert_eq!(route, Port::Roce.route(&sent));
                }
                outbox.on_sent(1);
            }
            assert!(frames.is_empty());
        }
        assert_eq!(longest_run, MAX_SEGMENTS);
    }

    #[test]
    fn a_datagram_has_the_frames_of_one_process() {
        let mut outbox = Outbox::new(Port::Roce);
        for qpn in [2, 3, 1 << 17, 1 << 17, MANAGEMENT_QP, MANAGEMENT_QP] {
            outbox.address(qpn);
            outbox.push(MAX_FRAME, &mut |it| Some(seal(&envelope(0, 0), (7, 64), it)));
        }
        assert!(outbox.runs.iter().map(Run::frames).eq([2, 2, 1, 1]));
    }

    #[test]
    fn segmentation_is_given_up_only_if_a_refused_runs_frame_goes_alone() {
        for (goes_alone, runs_afterwards) in [(true, 2), (false, 1)] {
            let mut outbox = Outbox::new(Port::Offload);
            let push_two = |outbox: &mut Outbox| {
                outbox.runs.clear();
                outbox.open.clear();
                for _ in 0..2 {
                    outbox.push(MAX_FRAME, &mut |it| Some(seal(&envelope(0, 0), (7, 64), it)));
                }
                outbox.runs.len()
            };
            assert_eq!((push_two(&mut outbox), outbox.on_refusal(Some(libc::EINVAL))), (1, 0));
            if goes_alone {
                outbox.on_sent(1);
            } else {
                assert_eq!(outbox.on_refusal(Some(libc::EMSGSIZE)), 1);
            }
            assert_eq!(push_two(&mut outbox), runs_afterwards);
        }
    }
}
