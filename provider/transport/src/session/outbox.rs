//! A sender's messages that have no verdict yet.

use std::collections::VecDeque;

use rfx_wire::session::{Greeting, Label, Purpose, Welcome};

/// `P` is a payload. Verdicts come in the order of the numbers.
#[derive(Debug)]
pub struct Outbox<P> {
    session: u64,
    /// The number of the front of `open`.
    first: u64,
    open: VecDeque<Entry<P>>,
    bytes: u64,
    /// How many of `open` the present connection has been given.
    posted: usize,
    /// That of the last connection. All that is open has gone only to a receiver with its epoch.
    welcome: Option<Welcome>,
    is_connected: bool,
}

#[derive(Debug)]
struct Entry<P> {
    purpose: Purpose,
    payload: P,
    len: u32,
    is_withdrawn: bool,
}

impl<P> Outbox<P> {
    pub fn new(session: u64) -> Self {
        let (open, welcome) = Default::default();
        Self { session, first: 0, open, bytes: 0, posted: 0, welcome, is_connected: false }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// The longest message that the receiver takes, while there is a connection.
    pub fn max_len(&self) -> Option<u32> {
        Some(self.welcome.as_ref().filter(|_| self.is_connected)?.max_len)
    }

    pub fn greeting(&self) -> Greeting {
        Greeting { session: self.session, first: self.first }
    }

    /// Returns the messages whose outcome is unknown, because this receiver does not remember them.
    pub fn on_connected(&mut self, welcome: Welcome) -> Vec<(u64, P)> {
        let remembers = self.welcome.replace(welcome).is_some_and(|it| it.epoch == welcome.epoch);
        let lost = if remembers { Vec::new() } else { std::iter::from_fn(|| self.pop()).collect() };
        for entry in self.open.iter_mut().filter(|entry| entry.is_withdrawn) {
            entry.purpose = Purpose::Withdrawal;
        }
        (self.is_connected, self.posted) = (true, 0);
        lost
    }

    pub fn on_broken(&mut self) {
        self.is_connected = false;
    }

    /// There is never room without a connection, so what waits for one has certainly not been sent.
    pub fn has_room(&self, len: u32) -> bool {
        self.welcome.as_ref().filter(|_| self.is_connected).is_some_and(|welcome| {
            let fits = self.bytes + u64::from(len) <= welcome.window_bytes.into();
            self.open.len() < welcome.window as usize && (fits || self.is_empty())
        })
    }

    /// Takes something for which there [is room](Self::has_room), and returns its number.
    pub fn push(&mut self, purpose: Purpose, payload: P, len: u32) -> u64 {
        self.open.push_back(Entry { purpose, payload, len, is_withdrawn: false });
        self.bytes += u64::from(len);
        self.first + self.open.len() as u64 - 1
    }

    /// Has a message that nobody waits for any more settled, but not sent on any later connection.
    pub fn withdraw(&mut self, number: u64) {
        let entry = number.checked_sub(self.first).and_then(|it| self.open.get_mut(it as usize));
        if let Some(entry) = entry.filter(|entry| entry.purpose == Purpose::Message) {
            entry.is_withdrawn = true;
        }
    }

    pub fn has_unposted(&self) -> bool {
        self.is_connected && self.posted < self.open.len()
    }

    /// The next SEND for the connection: its number, its label, and a payload with its length.
    pub fn next_to_post(&mut self) -> Option<(u64, Label, (&P, u32))> {
        let Entry { purpose, payload, len, .. } =
            self.open.get(self.posted).filter(|_| self.is_connected)?;
        let number = self.first + self.posted as u64;
        let label = Label { purpose: *purpose, open: self.posted as u16, number: number as u16 };
        self.posted += 1;
        Some((number, label, (payload, if *purpose == Purpose::Withdrawal { 0 } else { *len })))
    }

    /// The connection has brought the verdict of its oldest SEND. Returns that one's number.
    pub fn on_verdict(&mut self) -> Option<(u64, P)> {
        self.posted = self.posted.checked_sub(1)?;
        self.pop()
    }

    fn pop(&mut self) -> Option<(u64, P)> {
        let entry = self.open.pop_front()?;
        self.bytes -= u64::from(entry.len);
        self.first += 1;
        Some((self.first - 1, entry.payload))
    }
}
