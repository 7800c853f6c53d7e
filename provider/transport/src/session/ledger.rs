//! What a receiver remembers of its senders' messages.

use std::collections::{BTreeMap, HashMap, VecDeque};

use rfx_wire::session::{Greeting, Label, Purpose};
use smallvec::{SmallVec, smallvec};

use super::{Fate, MessageId};

/// How much is kept for senders that have no connection and nothing undecided. The oldest goes first.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub sessions: usize,
    pub verdicts: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { sessions: 1 << 16, verdicts: 1 << 20 }
    }
}

/// `A` names an arrival, whose sender waits for a verdict.
#[derive(Debug)]
pub struct Ledger<A> {
    sessions: HashMap<u64, Session<A>>,
    /// The sessions that are not in use, by when that ended, and the records in them.
    idle: BTreeMap<u64, u64>,
    idle_records: usize,
    departures: u64,
    limits: Limits,
}

#[derive(Debug)]
struct Session<A> {
    epoch: u64,
    /// No message below this number is delivered any more.
    next: u64,
    /// The sender has the verdicts below this one. From it on, each delivered message has a record.
    floor: u64,
    records: VecDeque<(u64, Record<A>)>,
    connections: usize,
    undecided: usize,
    /// Its key in `idle`.
    departure: u64,
}

#[derive(Debug)]
enum Record<A> {
    /// With its arrival, and any that has repeated it.
    Undecided(SmallVec<[A; 1]>),
    Decided(Fate),
}

/// One connection's place in its session. Give it back to [`Ledger::close`].
#[derive(Debug)]
pub struct Reader {
    session: u64,
    expected: u64,
}

/// What to do about an arrival.
#[derive(Debug, PartialEq, Eq)]
pub enum Action<A> {
    /// Give it to the program, and its verdict to [`Ledger::decide`].
    Deliver(MessageId),
    /// It repeats a message that is undecided, and [`Ledger::decide`] will return it.
    Wait,
    Answer(A, Fate),
    /// It asks about a message that only the program can remember.
    Recall(A, MessageId),
}

impl<A> Ledger<A> {
    pub fn new(limits: Limits) -> Self {
        let (sessions, idle) = Default::default();
        Self { sessions, idle, idle_records: 0, departures: 0, limits }
    }

    /// Takes a connection. Returns the session's epoch, which for a new one is `fresh_epoch`.
    pub fn open(&mut self, greeting: Greeting, fresh_epoch: u64) -> (Reader, u64) {
        let Greeting { session: key, first } = greeting;
        let session = self.sessions.entry(key).or_insert_with(|| Session {
            epoch: fresh_epoch,
            next: first,
            // What its sender has open may have gone to an earlier process. The first label tells.
            floor: u64::MAX,
            records: VecDeque::new(),
            connections: 0,
            undecided: 0,
            departure: 0,
        });
        if self.idle.remove(&std::mem::take(&mut session.departure)).is_some() {
            self.idle_records -= session.records.len();
        }
        session.connections += 1;
        (Reader { session: key, expected: first }, session.epoch)
    }

    pub fn close(&mut self, Reader { session: key, .. }: Reader) {
        let session = self.sessions.get_mut(&key).expect("a session outlasts its connections");
        session.connections -= 1;
        self.retire_if_unused(key);
    }

    /// A session with an undecided message must stay, or the program would be asked about that.
    fn retire_if_unused(&mut self, key: u64) {
        let unused = |it: &&mut Session<A>| it.connections == 0 && it.undecided == 0;
        if let Some(session) = self.sessions.get_mut(&key).filter(unused) {
            self.departures += 1;
            session.departure = self.departures;
            session.records.shrink_to_fit();
            self.idle.insert(self.departures, key);
            self.idle_records += session.records.len();
        }
        while (self.idle.len() > self.limits.sessions || self.idle_records > self.limits.verdicts)
            && let Some((_, oldest)) = self.idle.pop_first()
        {
            self.idle_records -= self.sessions.remove(&oldest).map_or(0, |it| it.records.len());
        }
    }

    /// Takes the next SEND of a connection.
    pub fn on_arrival(
        &mut self,
        reader: &mut Reader,
        (label, payload): (Label, &[u8]),
        arrival: A,
    ) -> Action<A> {
        let ahead = label.number.wrapping_sub(reader.expected as u16);
        let number = reader.expected.saturating_add(ahead.into());
        reader.expected = number.saturating_add(1);
        let session = self.sessions.get_mut(&reader.session).expect("it has a connection");
        session.raise_floor(number.saturating_sub(label.open.into()));
        let is_new = number >= session.next && number < reader.expected;
        session.next = session.next.max(reader.expected);
        match label.purpose {
            Purpose::Question => match payload.try_into() {
                Ok(id) => self.answer(MessageId::from_bytes(id), arrival),
                Err(_) => Action::Answer(arrival, Fate::Unknown),
            },
            Purpose::Message if is_new => {
                session.undecided += 1;
                session.records.push_back((number, Record::Undecided(smallvec![arrival])));
                Action::Deliver(MessageId { sender: reader.session, number })
            }
            _ if number < session.floor => Action::Answer(arrival, Fate::Unknown),
            _ => match session.record(number) {
                Some(Record::Undecided(arrivals)) => {
                    // Only the last few connections can still be alive.
                    if arrivals.len() == MAX_REPEATS {
                        arrivals.remove(0);
                    }
                    arrivals.push(arrival);
                    Action::Wait
                }
                Some(Record::Decided(fate)) => Action::Answer(arrival, fate.clone()),
                None => Action::Answer(arrival, Fate::NotReceived),
            },
        }
    }

    fn answer(&mut self, id: MessageId, arrival: A) -> Action<A> {
        let session = self.sessions.get_mut(&id.sender);
        let Some(session) = session.filter(|session| session.floor <= id.number) else {
            return Action::Recall(arrival, id);
        };
        if session.connections == 0 {
            // Its sender is gone. Should that come back, the message is turned away.
            session.next = session.next.max(id.number.saturating_add(1));
        }
        let fate = match (id.number < session.next, session.record(id.number)) {
            // The program has dropped it, and may have stored it first.
            (_, Some(Record::Decided(Fate::Unknown))) => return Action::Recall(arrival, id),
            (_, Some(Record::Decided(fate))) => fate.clone(),
            (true, None) => Fate::NotReceived,
            // It is undecided, or may be on its way.
            _ => Fate::Unknown,
        };
        Action::Answer(arrival, fate)
    }

    /// Notes the one verdict of a delivered message, and returns the arrivals that wait for it.
    pub fn decide(&mut self, id: MessageId, fate: &Fate) -> SmallVec<[A; 1]> {
        let Some(session) = self.sessions.get_mut(&id.sender) else { return SmallVec::new() };
        let decided = |record| std::mem::replace(record, Record::Decided(fate.clone()));
        let record = session.record(id.number).map(decided);
        session.undecided -= 1;
        if session.connections == 0 {
            self.retire_if_unused(id.sender);
        }
        if let Some(Record::Undecided(arrivals)) = record { arrivals } else { SmallVec::new() }
    }
}

/// How many connections can wait for the verdict of one message.
const MAX_REPEATS: usize = 4;

impl<A> Session<A> {
    fn raise_floor(&mut self, floor: u64) {
        self.floor = if self.floor == u64::MAX { floor } else { self.floor.max(floor) };
        while self.records.pop_front_if(|(number, _)| *number < self.floor).is_some() {}
    }

    fn record(&mut self, number: u64) -> Option<&mut Record<A>> {
        let index = self.records.binary_search_by_key(&number, |(number, _)| *number).ok()?;
        Some(&mut self.records[index].1)
    }
}
