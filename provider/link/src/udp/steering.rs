//! Having the kernel give each datagram on port 4791 to the process that it is for.
//!
//! The devices of one user are the *members* of the port. The kernel keeps their sockets in a list, and
//! runs one program, which any of them can replace, to choose an index in that. So each member
//! publishes its index as a [name](Slot::claim), where the others can read it even while it is stopped.
//!
//! The kernel tells no socket its index. A new one goes to the end of the list, and the last one takes
//! the place of one that closes, so a member can guess. A *roll call* then makes sure: it is one
//! datagram to each index, which says where it was sent.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rfx_wire::UDP_PORT;
use rfx_xdp_prog::{PortMember, PortSharing};

use super::messages::{self, BATCH, HOP_LIMIT, Outgoing, Route};
use super::socket::UdpSocket;
use crate::local::{LocalLink, Turnover};
use crate::sync::Mutex;
use crate::{Claim, EventFd, Slot};

/// Frames that keep going astray cause a roll call only this often.
const CALL_EVERY: Duration = Duration::from_millis(100);

pub struct Steering {
    socket: Arc<UdpSocket>,
    state: Mutex<State>,
    /// The last roll call that was heard, and the index that it gave until that is published.
    answer: Mutex<(u32, Option<u8>)>,
    is_doubted: AtomicBool,
    is_alone: AtomicBool,
    /// Asks for [`Self::attend`], so that names are claimed by a thread in the device's namespace.
    pub news: EventFd,
    slot: Arc<Slot>,
    local: Arc<LocalLink>,
}

struct State {
    own: Enrolment,
    turnover: Turnover,
    last_call: Option<Instant>,
}

/// The names that make a device a member.
pub struct Enrolment {
    _member: Option<Claim>,
    index: (u8, Option<Claim>),
    listens: Option<Claim>,
}

impl Enrolment {
    /// For a socket that is about to be bound.
    pub fn new(slot: &Slot) -> io::Result<Self> {
        let (number, index) = (slot.number(), member_slots(slot).len() as u8);
        let index = (index, slot.claim(&index_name(number, index))?);
        Ok(Self { _member: slot.claim(&member_name(number))?, index, listens: None })
    }
}

impl Steering {
    pub fn new(
        socket: Arc<UdpSocket>,
        own: Enrolment,
        slot: Arc<Slot>,
        local: Arc<LocalLink>,
    ) -> io::Result<Self> {
        let state = State { own, turnover: local.turnover(), last_call: None };
        let (answer, is_doubted, is_alone) = Default::default();
        let news = EventFd::new()?;
        let steering = Self {
            socket,
            state: Mutex::new(state),
            answer,
            is_doubted,
            is_alone,
            news,
            slot,
            local,
        };
        let mut state = steering.state.lock();
        steering.count_devices();
        let members = steering.install()?;
        // Another may have been bound between our count and our socket.
        steering.call_roll(&mut state, members);
        drop(state);
        Ok(steering)
    }

    /// Whether the interface has no other device, on any link.
    pub fn is_alone(&self) -> bool {
        self.is_alone.load(Relaxed)
    }

    /// Connection requests go only to members that have called this, if there are any.
    pub fn listen(&self) {
        let own = &mut self.state.lock().own;
        if own.listens.is_none() {
            own.listens = self.slot.claim(&listener_name(self.slot.number())).ok().flatten();
            // Without it, they are passed on as before.
            let _ = self.install();
        }
    }

    /// Returns whether a datagram from a member is a roll call.
    pub fn hear(&self, payload: &[u8]) -> bool {
        let (&[tag, index, call], []) = payload.as_chunks() else { return false };
        let [tag, index, call] = [tag, index, call].map(u32::from_be_bytes);
        let answer = &mut *self.answer.lock();
        // Datagrams for indexes beyond the list go to anyone, but only after its own.
        if tag == PortSharing::ROLL_CALL && call != answer.0 {
            *answer = (call, index.try_into().ok());
            self.news.signal();
        }
        tag == PortSharing::ROLL_CALL
    }

    /// A frame has come that was for another member.
    pub fn doubt(&self) {
        if !self.is_doubted.swap(true, Relaxed) {
            self.news.signal();
        }
    }

    /// Follows roll calls, and the coming and going of devices. Call it after the local link's turn.
    pub fn attend(&self) {
        self.news.clear();
        let state = &mut *self.state.lock();
        let answered = self.answer.lock().1.take();
        answered.into_iter().for_each(|index| self.publish(state, index));

        let before = std::mem::replace(&mut state.turnover, self.local.turnover());
        let has_lost_one = state.turnover.departures != before.departures;
        if has_lost_one || self.is_alone() && state.turnover != before {
            self.count_devices();
            // The thread is to receive once more, which follows the count.
            self.news.signal();
        }
        let is_due = state.last_call.is_none_or(|last| last.elapsed() > CALL_EVERY);
        let is_doubted = self.is_doubted.swap(false, Relaxed) && is_due;
        if has_lost_one || is_doubted {
            let count = member_slots(&self.slot).len();
            let has_moved = usize::from(state.own.index.0) >= count;
            if has_moved {
                let taken = Vec::from_iter(self.members().iter().map(|member| member.index));
                self.publish(state, (0..Slot::COUNT).find(|it| !taken.contains(it)).unwrap_or(0));
            }
            // Of two members that install a program at once, the later may have the older list.
            if (has_moved || is_doubted) && self.install().is_ok() {
                self.call_roll(state, count);
            }
        }
    }

    fn count_devices(&self) {
        self.is_alone.store(Slot::census(self.socket.interface).0 == 1, Relaxed);
    }

    /// If that fails, frames are passed on until a later roll call.
    fn publish(&self, state: &mut State, index: u8) {
        if index != state.own.index.0
            && let Ok(name) = self.slot.claim(&index_name(self.slot.number(), index))
        {
            state.own.index = (index, name);
            let _ = self.install();
        }
    }

    /// Returns how many members there are.
    fn install(&self) -> io::Result<usize> {
        let sharing = PortSharing { slot_shift: Slot::SHIFT, members: self.members() };
        self.socket.steer_port(&sharing.program()).map(|()| sharing.members.len())
    }

    fn members(&self) -> Vec<PortMember> {
        let Ok(names) = self.slot.names() else { return Vec::new() };
        let describe = |slot| {
            let index = (0..Slot::COUNT).find(|&index| names.has(&index_name(slot, index)))?;
            Some(PortMember { slot, index, listens: names.has(&listener_name(slot)) })
        };
        member_slots(&self.slot).into_iter().filter_map(describe).collect()
    }

    /// It is lost where `lo` is down or a rule forbids it. The guesses then stand.
    fn call_roll(&self, state: &mut State, members: usize) {
        let Some(&own) = self.socket.addresses().first().filter(|_| members > 1) else { return };
        state.last_call = Some(Instant::now());
        let remote = (own, UDP_PORT).into();
        let route = Route { local: own, remote, traffic_class: 0, hop_limit: HOP_LIMIT };
        let call = getrandom::u32().unwrap_or(0);
        let words = |index| [PortSharing::ROLL_CALL, index, call].map(u32::to_be_bytes);
        for batch in Vec::from_iter((0..members as u32).map(words)).chunks(BATCH) {
            let batch = batch.iter().map(|words| Outgoing::single(route, words.as_flattened()));
            let _ = messages::send(self.socket.as_fd(), self.socket.interface, batch);
        }
    }
}

pub fn is_member(slot: &Slot, number: u8) -> bool {
    slot.is_claimed(&member_name(number))
}

fn member_slots(slot: &Slot) -> Vec<u8> {
    let Ok(names) = slot.names() else { return Vec::new() };
    (0..Slot::COUNT).filter(|&number| names.has(&member_name(number))).collect()
}

fn member_name(slot: u8) -> String {
    format!("udp/{slot}")
}

fn index_name(slot: u8, index: u8) -> String {
    format!("udp/{slot}/{index}")
}

fn listener_name(slot: u8) -> String {
    format!("udp/{slot}/listens")
}
