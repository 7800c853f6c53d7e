//! A client that writes and reads the records of a staged region, over a link that loses, repeats,
//! reorders and damages packets. A whole record is one byte, repeated.

mod memory;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use rfx_transport::{
    Access, Capacity, CommitMode, Data, DigestMode, Event, Kind, Offer, Params, QueuePair, Reason,
    Remote, SendFlags, SendOp, SendRequest, Sge, State, Status, Time,
};
use rfx_wire::{Features, Opcode, Packet, Qpn};

use self::memory::{KEY, Memory};

/// Three packets.
const RECORD: usize = 600;
const RECORDS: usize = 2;
/// The client has a buffer for each request in flight.
const SLOTS: usize = 8;

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Depth: u8 {
        const PUBLISHED = 1;
        const REJECTED = 2;
        /// A READ succeeded with bytes that the region no longer held.
        const OLD_BYTES_READ = 4;
        const SNAPSHOT_LOST = 8;
        const MISMATCH = 16;
        const TOO_LARGE = 32;
    }
}

#[derive(Debug)]
struct Setup {
    explicit: bool,
    digests: bool,
    reflects: bool,
    lone_rejects: bool,
    /// In hundreds of bytes.
    shadow_limit: u8,
}

#[derive(Debug)]
enum Step {
    Write {
        record: bool,
    },
    Read {
        record: bool,
    },
    /// Another queue pair commits.
    Replace {
        record: bool,
    },
    /// Each of these is for the packets on their way to one end.
    Deliver {
        to_owner: bool,
        count: u8,
    },
    Lose {
        to_owner: bool,
        which: u8,
    },
    Repeat {
        to_owner: bool,
        which: u8,
    },
    Damage {
        to_owner: bool,
        which: u8,
        byte: u8,
        bits: u8,
    },
    Exchange,
    Commit,
    Reject,
    Wait {
        log_millis: u8,
    },
}

impl Step {
    /// Every step takes four bytes, so that a mutation leaves the later ones as they are.
    fn new([kind, which, byte, bits]: [u8; 4]) -> Self {
        let (record, to_owner) = (kind & 1 == 1, kind & 1 == 1);
        match kind >> 1 & 15 {
            0 | 1 => Self::Write { record },
            2 | 3 => Self::Read { record },
            4 => Self::Replace { record },
            5..8 => Self::Deliver { to_owner, count: which },
            8 => Self::Lose { to_owner, which },
            9 => Self::Repeat { to_owner, which },
            10 => Self::Damage { to_owner, which, byte, bits },
            11 => Self::Exchange,
            12 | 13 => Self::Commit,
            14 => Self::Reject,
            _ => Self::Wait { log_millis: which },
        }
    }
}

struct End {
    qp: QueuePair,
    memory: Memory,
    inbox: VecDeque<Vec<u8>>,
}

struct World {
    /// The client, and the region's owner.
    ends: [End; 2],
    setup: Setup,
    posted: u64,
    version: u8,
    /// The requests in flight: their numbers and records.
    requests: VecDeque<(u64, Range<usize>)>,
    /// What each WRITE that was published held, until its completion.
    published: VecDeque<u8>,
    /// A packet without a digest was damaged, so only panics count from here on.
    fooled: bool,
    depth: Depth,
}

pub fn run(input: &[u8]) -> Depth {
    let Some((&[flags, shadow_limit], steps)) = input.split_first_chunk() else {
        return Depth::empty();
    };
    let [explicit, digests, reflects, lone_rejects] = [1, 2, 4, 8].map(|bit| flags & bit != 0);
    let mut world = World::new(Setup { explicit, digests, reflects, lone_rejects, shadow_limit });
    world.act(Step::Exchange);
    steps.as_chunks().0.iter().for_each(|&bytes| world.act(Step::new(bytes)));
    world.depth
}

fn span(index: usize) -> Range<usize> {
    index * RECORD..(index + 1) * RECORD
}

fn is_whole(record: &[u8]) -> bool {
    record.iter().all(|&byte| byte == record[0])
}

impl End {
    fn new(setup: &Setup, records: usize) -> Self {
        let sends = SLOTS as u32;
        let capacity =
            Capacity { sends, receives: 0, send_sges: 1, receive_sges: 0, inline_bytes: 0 };
        let (mut qp, mut memory) = (QueuePair::new(capacity), Memory::new(records * RECORD));
        let mut features = Features::DIGEST;
        features.set(Features::REFLECTION, setup.reflects);
        qp.offer(Offer {
            qpn: Qpn::default(),
            features,
            max_frame: 1500,
            epoch: records as u32,
            presence_port: 0,
        });
        qp.set_digest_mode(if setup.digests { DigestMode::On } else { DigestMode::Off }).unwrap();
        let mut settings = qp.commit_settings();
        settings.mode = if setup.explicit { CommitMode::Explicit } else { CommitMode::Off };
        settings.shadow_limit = 100 * u32::from(setup.shadow_limit % 32);
        settings.lone_rejects = setup.lone_rejects;
        qp.set_commit_settings(Time(0), &mut memory, settings).unwrap();
        qp.params = Params {
            access: Access::all(),
            max_rd_atomic: 4,
            max_dest_rd_atomic: 2,
            timeout: 14,
            retry_cnt: 7,
            ..Params::default()
        };
        [State::Init, State::Rtr, State::Rts].into_iter().for_each(|to| qp.enter(&mut memory, to));
        Self { qp, memory, inbox: VecDeque::new() }
    }

    fn pick(&self, which: u8) -> usize {
        usize::from(which) % self.inbox.len().max(1)
    }
}

impl World {
    fn new(setup: Setup) -> Self {
        Self {
            ends: [End::new(&setup, SLOTS), End::new(&setup, RECORDS)],
            setup,
            posted: 0,
            version: 0,
            requests: VecDeque::new(),
            published: VecDeque::new(),
            fooled: false,
            depth: Depth::empty(),
        }
    }

    fn act(&mut self, step: Step) {
        match step {
            Step::Write { record } => self.post(record, |to| SendOp::Write { to, immediate: None }),
            Step::Read { record } => self.post(record, |from| SendOp::Read { from }),
            Step::Replace { record } => {
                self.version = self.version.wrapping_add(1);
                self.ends[1].memory.change(span(record.into()), &[self.version; RECORD]);
            }
            Step::Deliver { to_owner, count } => self.deliver(to_owner, usize::from(count % 8)),
            Step::Lose { to_owner, which } => {
                let end = &mut self.ends[usize::from(to_owner)];
                end.inbox.remove(end.pick(which));
            }
            Step::Repeat { to_owner, which } => {
                let end = &mut self.ends[usize::from(to_owner)];
                end.inbox.extend(end.inbox.get(end.pick(which)).cloned());
            }
            Step::Damage { to_owner, which, byte, bits } => {
                let end = &mut self.ends[usize::from(to_owner)];
                let which = end.pick(which);
                if let Some(packet) = end.inbox.get_mut(which) {
                    let (byte, before) = (usize::from(byte) % packet.len(), packet[0]);
                    packet[byte] ^= bits;
                    self.fooled |= ![before, packet[0]].iter().all(|&it| Opcode(it).has_digest());
                }
            }
            Step::Exchange => {
                [true, false, true, false].into_iter().for_each(|to| self.deliver(to, 64))
            }
            Step::Commit => self.decide(true),
            Step::Reject => self.decide(false),
            Step::Wait { log_millis } => {
                for End { qp, memory, .. } in &mut self.ends {
                    memory.now = memory.now + Duration::from_millis(1 << (log_millis % 16));
                    qp.on_timeout(memory.now, memory);
                }
            }
        }
        self.settle();
    }

    fn post(&mut self, record: bool, op: impl FnOnce(Remote) -> SendOp) {
        let End { qp, memory, .. } = &mut self.ends[0];
        if self.requests.len() == SLOTS {
            return;
        }
        let (id, record) = (self.posted, span(record.into()));
        let slot = span(id as usize % SLOTS);
        self.version = self.version.wrapping_add(1);
        memory.bytes[slot.clone()].fill(self.version);
        let buffer = Sge { addr: slot.start as u64, len: RECORD as u32, key: KEY };
        let (op, data) = (
            op(Remote { addr: record.start as u64, key: KEY }),
            Data::Registered([buffer].into_iter().collect()),
        );
        qp.post_send(memory, SendRequest { id, op, flags: SendFlags::SIGNALED, data }).unwrap();
        self.requests.push_back((id, record));
        self.posted += 1;
    }

    fn deliver(&mut self, to_owner: bool, count: usize) {
        for _ in 0..count {
            self.settle();
            let End { qp, memory, inbox } = &mut self.ends[usize::from(to_owner)];
            let Some(bytes) = inbox.pop_front() else { return };
            Packet::parse(&bytes).iter().for_each(|packet| {
                packet.with_view(|packet| qp.receive(memory.now, memory, packet))
            });
        }
    }

    fn decide(&mut self, commit: bool) {
        let End { qp, memory, .. } = &mut self.ends[1];
        let Some(arrival) = memory.arrivals.pop_front() else { return };
        if !qp.hand_over_arrival(memory.now, memory, arrival.seq) {
            return;
        }
        let (before, shadow) = (memory.bytes.clone(), qp.shadow(arrival.seq));
        assert!(self.fooled || is_whole(shadow.as_ref().unwrap()), "a damaged WRITE was reported");
        if commit && qp.commit(memory.now, memory, arrival.seq).is_ok() {
            if let (Some(shadow), Some((range, _))) = (shadow, memory.published.pop()) {
                assert_eq!(memory.bytes[range], shadow[..], "a commit published other bytes");
                self.published.push_back(shadow[0]);
            }
        } else {
            let _ = qp.reject(memory.now, memory, arrival.seq, Reason::Rejected(0));
            assert!(memory.bytes == before, "a WRITE that was not committed changed the region");
            self.depth |= Depth::REJECTED;
        }
    }

    /// Puts what each end has to send on the link, and checks what has happened.
    fn settle(&mut self) {
        for from in 0..2 {
            let mut buffer = [0; 512];
            while let End { qp, memory, .. } = &mut self.ends[from]
                && let Some(len) = qp.transmit(memory.now, memory, &mut buffer)
            {
                let inbox = &mut self.ends[1 - from].inbox;
                inbox.extend((inbox.len() < 64).then(|| buffer[..len].to_vec()));
            }
        }
        let [client, owner] = self.ends.each_mut().map(|end| &mut end.memory);
        for (_, version) in owner.published.drain(..) {
            assert!(!self.setup.explicit, "a WRITE was published without a commit");
            self.published.push_back(version);
        }
        assert!(self.fooled || owner.bytes.chunks(RECORD).all(is_whole), "the region is torn");

        while let Some(done) = client.completions.pop_front() {
            let (id, record) = self.requests.pop_front().expect("a completion was made up");
            assert_eq!(done.id, id);
            let bytes = &client.bytes[span(id as usize % SLOTS)];
            if done.status != Status::Success || self.fooled {
                continue;
            }
            assert!(is_whole(bytes), "a READ succeeded with a torn record");
            if done.kind == Kind::Write {
                assert_eq!(self.published.pop_front(), Some(bytes[0]), "a false success");
                self.depth |= Depth::PUBLISHED;
            } else if *bytes != owner.bytes[record] {
                self.depth |= Depth::OLD_BYTES_READ;
            }
        }
        self.depth.set(Depth::SNAPSHOT_LOST, owner.lost_snapshot);
        for event in owner.events.drain(..).chain(client.events.drain(..)) {
            self.depth |= match event {
                Event::DigestMismatch => Depth::MISMATCH,
                Event::ShadowExhausted => Depth::TOO_LARGE,
                _ => Depth::empty(),
            };
        }
    }
}
