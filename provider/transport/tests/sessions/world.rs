//! One sender and its receiver, over connections that break at any moment. The fuzzer runs it too.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv6Addr;

use rfx_transport::session::{Action, Fate, Ledger, Limits, MessageId, Outbox, Reader};
use rfx_wire::session::{Greeting, Label, Purpose, Welcome};

const SESSION: u64 = 7;

bitflags::bitflags! {
    /// What a run has brought about.
    #[derive(Debug, Default, Clone, Copy)]
    pub struct Depth: u8 {
        const COMMITTED = 1;
        const REJECTED = 1 << 1;
        const NOT_RECEIVED = 1 << 2;
        const UNKNOWN = 1 << 3;
        const REPEAT_WAITED = 1 << 4;
        const REPEAT_ANSWERED = 1 << 5;
        const RECALLED = 1 << 6;
        const LATE_ARRIVAL = 1 << 7;
    }
}

/// A connection, and the index of a SEND on it.
type Arrival = (usize, usize);

#[derive(Default)]
struct Connection {
    /// The receiver's end, until that closes. It can outlast the sender's.
    reader: Option<Reader>,
    under_way: VecDeque<(u32, Vec<u8>)>,
    /// One for each SEND that has arrived. Those before `completed` have got back.
    verdicts: Vec<Option<Fate>>,
    completed: usize,
}

struct World<'a> {
    choose: &'a mut dyn FnMut(usize) -> usize,
    window: u32,
    /// A payload is the message's bytes, or the identity that a question is about.
    outbox: Outbox<(Purpose, Vec<u8>)>,
    ledger: Ledger<Arrival>,
    connections: Vec<Connection>,
    present: Option<usize>,
    epochs: u64,
    sent: Vec<u64>,
    withdrawn: BTreeSet<u64>,
    undecided: Vec<MessageId>,
    /// Each message that the program has had, with its verdict. It survives restarts.
    delivered: BTreeMap<u64, Option<Fate>>,
    /// The sender has been told that these never arrive.
    denied: BTreeSet<u64>,
    /// The receiver has lost its memory since the messages below this number were sent.
    forgotten_below: u64,
    next_number: u64,
    depth: Depth,
}

/// `choose(n)` gives a number below `n`. It panics if a promise is broken.
pub fn run(steps: usize, choose: &mut dyn FnMut(usize) -> usize) -> Depth {
    let mut world = World {
        window: 1 + choose(8) as u32,
        choose,
        outbox: Outbox::new(SESSION),
        ledger: ledger(),
        connections: Vec::new(),
        present: None,
        epochs: 0,
        sent: Vec::new(),
        withdrawn: BTreeSet::new(),
        undecided: Vec::new(),
        delivered: BTreeMap::new(),
        denied: BTreeSet::new(),
        forgotten_below: 0,
        next_number: 0,
        depth: Depth::empty(),
    };
    (0..steps).for_each(|_| world.step());
    world.settle();
    world.depth
}

fn ledger() -> Ledger<Arrival> {
    Ledger::new(Limits { sessions: 1, verdicts: 64 })
}

impl World<'_> {
    fn step(&mut self) {
        let recent = self.connections.len().saturating_sub(1 + (self.choose)(3));
        match (self.choose)(40) {
            0..8 => self.send(),
            8 => self.ask(),
            9..20 => self.arrive(self.present.unwrap_or(recent)),
            20..22 => self.arrive(recent),
            22..28 => self.decide(),
            28..34 => self.complete(),
            34 | 35 => self.connect(),
            36 => self.cut(),
            37 => self.close(recent),
            38 if !self.sent.is_empty() => {
                let number = self.sent[self.sent.len().saturating_sub(1 + (self.choose)(4))];
                self.outbox.withdraw(number);
                self.withdrawn.insert(number);
            }
            _ => match (self.choose)(8) {
                0 => self.restart(),
                1 => self.meet_stranger(),
                _ => {}
            },
        }
    }

    /// Once nothing breaks any more, everything ends.
    fn settle(&mut self) {
        self.cut();
        while self.present.is_none() {
            self.choose_connection(false);
        }
        for _ in 0..4 * (self.window as usize + self.undecided.len()) {
            self.arrive(self.connections.len() - 1);
            self.decide();
            self.complete();
        }
        assert!(self.outbox.is_empty(), "an outcome is never settled");
    }

    fn send(&mut self) {
        if self.outbox.has_room(8) {
            let bytes = self.next_number.to_be_bytes().into();
            self.push(Purpose::Message, bytes);
            self.sent.push(self.next_number - 1);
        }
    }

    fn ask(&mut self) {
        if self.outbox.has_room(16) && !self.sent.is_empty() {
            let number = self.sent[(self.choose)(self.sent.len())];
            self.push(Purpose::Question, MessageId { sender: SESSION, number }.to_bytes().into());
        }
    }

    fn push(&mut self, purpose: Purpose, bytes: Vec<u8>) {
        let len = bytes.len() as u32;
        assert_eq!(self.outbox.push(purpose, (purpose, bytes), len), self.next_number);
        self.next_number += 1;
        self.post();
    }

    fn post(&mut self) {
        let Some(present) = self.present else { return };
        while let Some((_, label, ((_, bytes), len))) = self.outbox.next_to_post() {
            let send = (label.encode(), bytes[..len as usize].into());
            self.connections[present].under_way.push_back(send);
        }
    }

    fn arrive(&mut self, index: usize) {
        let Some(connection) = self.connections.get_mut(index) else { return };
        let Some(reader) = &mut connection.reader else { return };
        let Some((immediate, bytes)) = connection.under_way.pop_front() else { return };
        let (label, arrival) =
            (Label::parse(immediate).unwrap(), (index, connection.verdicts.len()));
        connection.verdicts.push(None);
        self.depth.set(
            Depth::LATE_ARRIVAL,
            self.present != Some(index) || self.depth.contains(Depth::LATE_ARRIVAL),
        );
        match self.ledger.on_arrival(reader, (label, &bytes), arrival) {
            Action::Deliver(id) => {
                assert_eq!(bytes, id.number.to_be_bytes(), "a message has another's number");
                assert!(
                    self.delivered.last_key_value().is_none_or(|(&last, _)| last < id.number),
                    "{id} is out of order, or a repeat"
                );
                assert!(!self.denied.contains(&id.number), "{id} was said never to arrive");
                self.delivered.insert(id.number, None);
                self.undecided.push(id);
            }
            Action::Wait => self.depth |= Depth::REPEAT_WAITED,
            Action::Answer(arrival, fate) => {
                self.depth |= Depth::REPEAT_ANSWERED;
                self.answer(arrival, fate);
            }
            Action::Recall(arrival, id) => {
                self.depth |= Depth::RECALLED;
                let fate = match self.delivered.get(&id.number) {
                    Some(Some(verdict)) => verdict.clone(),
                    _ => Fate::NotReceived,
                };
                self.answer(arrival, fate);
            }
        }
    }

    /// The fate goes as the verdict that would carry it.
    fn answer(&mut self, (connection, send): Arrival, fate: Fate) {
        let carried = match fate.as_verdict() {
            Ok(reply) => Some(Fate::Committed(reply.into())),
            Err(reason) => Fate::of_reject(rfx_transport::Reason::from_code(reason.code())),
        };
        assert_eq!(carried, Some(fate));
        assert!(
            std::mem::replace(&mut self.connections[connection].verdicts[send], carried).is_none()
        );
    }

    fn decide(&mut self) {
        if self.undecided.is_empty() {
            return;
        }
        let id = self.undecided.swap_remove((self.choose)(self.undecided.len()));
        let fate = match (self.choose)(4) {
            0 => Fate::Rejected(id.number as u32 % 3),
            1 => Fate::Committed(Vec::new()),
            _ => Fate::Committed(id.to_bytes().into()),
        };
        self.delivered.insert(id.number, Some(fate.clone()));
        self.ledger.decide(id, &fate).into_iter().for_each(|it| self.answer(it, fate.clone()));
    }

    fn complete(&mut self) {
        let Some(connection) = self.present.map(|index| &mut self.connections[index]) else {
            return;
        };
        let Some(Some(fate)) = connection.verdicts.get(connection.completed).cloned() else {
            return;
        };
        connection.completed += 1;
        let settled = self.outbox.on_verdict().unwrap();
        self.check(settled, fate);
    }

    fn check(&mut self, (number, (purpose, bytes)): (u64, (Purpose, Vec<u8>)), fate: Fate) {
        let is_question = purpose == Purpose::Question;
        let about = if is_question {
            MessageId::from_bytes(bytes.try_into().unwrap()).number
        } else {
            number
        };
        self.depth |= match fate {
            Fate::Unknown => {
                assert!(
                    is_question || number < self.forgotten_below,
                    "{number} is unknown for no reason"
                );
                Depth::UNKNOWN
            }
            Fate::NotReceived => {
                assert!(is_question || self.withdrawn.contains(&number), "{number} was dropped");
                let stored = self.delivered.get(&about);
                assert!(
                    matches!(stored, None | Some(Some(Fate::NotReceived))),
                    "{about} is {stored:?}"
                );
                self.denied.insert(about);
                Depth::NOT_RECEIVED
            }
            _ => {
                assert_eq!(self.delivered.get(&about), Some(&Some(fate.clone())), "for {about}");
                if matches!(fate, Fate::Committed(_)) { Depth::COMMITTED } else { Depth::REJECTED }
            }
        };
    }

    fn connect(&mut self) {
        if self.present.is_none() {
            let is_lost = (self.choose)(3) == 0;
            self.choose_connection(is_lost);
        }
    }

    /// With `is_lost`, the sender never hears of the acceptance.
    fn choose_connection(&mut self, is_lost: bool) {
        self.epochs += 1;
        let greeting = Greeting::parse(&self.outbox.greeting().encode()).unwrap();
        let (reader, epoch) = self.ledger.open(greeting, self.epochs);
        if epoch == self.epochs {
            self.forgotten_below = self.next_number;
        }
        self.connections.push(Connection { reader: Some(reader), ..Connection::default() });
        if !is_lost {
            let addresses = [Ipv6Addr::UNSPECIFIED; _];
            let welcome =
                Welcome { epoch, max_len: 16, window: self.window, window_bytes: 40, addresses };
            for lost in self.outbox.on_connected(Welcome::parse(&welcome.encode()).unwrap()) {
                self.check(lost, Fate::Unknown);
            }
            self.present = Some(self.connections.len() - 1);
            self.post();
        }
    }

    fn cut(&mut self) {
        self.present = None;
        self.outbox.on_broken();
    }

    fn close(&mut self, index: usize) {
        let reader = self.connections.get_mut(index).and_then(|it| it.reader.take());
        reader.into_iter().for_each(|reader| self.ledger.close(reader));
    }

    fn restart(&mut self) {
        self.connections.iter_mut().for_each(|connection| connection.reader = None);
        // What was undecided is not on the disk.
        self.undecided
            .drain(..)
            .for_each(|id| _ = self.delivered.insert(id.number, Some(Fate::NotReceived)));
        self.ledger = ledger();
    }

    /// Another sender says anything at all. As it leaves, it can push our session out of the ledger.
    fn meet_stranger(&mut self) {
        let first = [0, u64::MAX - 2, 1 << 40][(self.choose)(3)];
        let (mut reader, _) = self.ledger.open(Greeting { session: SESSION + 1, first }, 0);
        for _ in 0..(self.choose)(8) {
            let immediate = u32::from_be_bytes([(); 4].map(|()| (self.choose)(256) as u8));
            let payload = &[0; 17][..15 + (self.choose)(3)];
            if let Some(label) = Label::parse(immediate)
                && let Action::Deliver(id) =
                    self.ledger.on_arrival(&mut reader, (label, payload), (usize::MAX, 0))
            {
                self.ledger.decide(id, &Fate::Unknown);
            }
        }
        self.ledger.close(reader);
    }
}
