//! Which devices share the interface, and the channel to each.
//!
//! A new device connects to every slot, its own included, so each learns of all the others. Two that
//! start together may get two channels; each then reads both and writes to one.

use std::collections::HashMap;
use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{self, SocketFlags};

use super::channel::{Channel, Greeting, Identity, Socket, Standing, is_trusted};
use super::guests::{Admission, Connections, Guests, Refusal};
use super::peek::PeekTable;
use super::ring::Writer;
use crate::Slot;
use crate::fork::Private;
use crate::sync::Mutex;

const SLOTS: usize = Slot::COUNT as usize;
/// Two for each peer, and as many again for peers whose end has not been noticed yet.
const MAX_CONNECTIONS: usize = 4 * SLOTS;

/// The sending end of a channel.
pub struct Sender {
    pub channel: Arc<Channel>,
    pub writer: Writer,
    /// Since when the ring has been full, if it is.
    pub full_since: Option<Instant>,
    /// The peer is no guest, and is known to read this channel.
    pub is_plain: bool,
}

/// How many devices have come to the interface and left it, as far as this one has noticed.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Turnover {
    pub arrivals: u32,
    pub departures: u32,
}

/// Lock order: `connections`, `directory`, a sender, and then its channel's guests.
pub struct Peers {
    pub senders: Box<[Mutex<Option<Sender>>]>,
    /// Channels have opened or closed since the last [`take_added`](Self::take_added).
    pub changed: AtomicBool,
    pub peek_table: Arc<PeekTable>,
    connections: Arc<Connections>,
    directory: Mutex<Directory>,
    /// Watches the listener and every connection.
    epoll: Private<OwnedFd>,
    slot: Arc<Slot>,
    identity: Identity,
}

#[derive(Default)]
struct Directory {
    channels: HashMap<RawFd, Arc<Channel>>,
    /// Channels that the receiver does not know of yet.
    added: Vec<Arc<Channel>>,
    /// Connections whose greeting has not come.
    ungreeted: Vec<Socket>,
    /// A bit for each slot that has a device, as far as we know.
    live: u128,
    turnover: Turnover,
}

impl Peers {
    pub fn open(slot: Arc<Slot>) -> io::Result<Self> {
        // A connection that fails is retried silently, so report here a limit that would fail all.
        crate::check_file_limit(super::ring::FILE_LEN as u64)?;
        let peers = Self {
            senders: (0..SLOTS).map(|_| Mutex::default()).collect(),
            changed: false.into(),
            peek_table: PeekTable::new(MAX_CONNECTIONS)?,
            connections: Arc::default(),
            directory: Mutex::default(),
            epoll: Private::open(|| epoll::create(CreateFlags::CLOEXEC))?,
            slot,
            identity: Identity::now(),
        };
        // Edge-triggered, or a process that is out of descriptors would be woken without end.
        peers.watch(peers.slot.listener()?, EventFlags::ET)?;
        let mut directory = peers.directory.lock();
        (0..Slot::COUNT).for_each(|peer| peers.connect(&mut directory, peer));
        peers.accept(&mut directory);
        drop(directory);
        Ok(peers)
    }

    pub fn epoll(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// The slots that have a device now, even one that has only just connected.
    pub fn live(&self) -> impl Iterator<Item = u8> {
        let mut directory = self.directory.lock();
        self.accept(&mut directory);
        let live = directory.live;
        (0..Slot::COUNT).filter(move |peer| live >> peer & 1 != 0)
    }

    /// The user whose device has slot `peer`, unless that device and this one trust each other.
    pub fn stranger(&self, peer: u8) -> Option<u32> {
        match self.channel_to(peer) {
            Some(channel) => self.identity.stranger(&channel.socket, |_| channel.guests.is_none()),
            None => self.identity.stranger(&self.slot.connect(peer).ok()??, is_trusted),
        }
    }

    /// Has the frames between two queue pairs pass, even if `theirs` is a stranger's. Of two
    /// strangers, the one that the other trusts opens the channel, and sees to what passes on it.
    pub fn admit(&self, ours: u32, theirs: u32) -> Result<Admission, Refusal> {
        let peer = Slot::of(theirs);
        self.connections.admit((ours, theirs), || {
            let Some(user) = self.stranger(peer) else { return Ok(None) };
            Ok(self.invite(peer, user)?.map(|channel| (user, channel)))
        })
    }

    /// The channel on which a stranger is our guest, or `None` if it is for the stranger to open one.
    fn invite(&self, peer: u8, user: u32) -> Result<Option<Arc<Channel>>, Refusal> {
        let (mut directory, refusal) = (self.directory.lock(), Refusal::Stranger { user });
        // The new connection's first frames must not go to a channel that ended with the last one.
        self.senders[usize::from(peer)].lock().take_if(|sender| sender.channel.is_hung_up());
        let open = self.channel_to(peer).filter(|channel| channel.standing != Standing::Doubtful);
        if let Some(channel) = open {
            return Ok(channel.guests.is_some().then_some(channel));
        }
        let socket = self.slot.connect(peer).ok().flatten().ok_or(refusal)?;
        if is_trusted(&socket) {
            return Ok(None);
        }
        if !Identity::now().is_privileged {
            return Err(refusal);
        }
        let guests = Some(Guests::default());
        let (channel, writer) =
            Channel::greet(&self.slot, (peer, socket), guests, &self.peek_table)
                .or(Err(refusal))?;
        self.add(&mut directory, channel, writer);
        self.channel_to(peer).ok_or(refusal).map(Some)
    }

    fn channel_to(&self, peer: u8) -> Option<Arc<Channel>> {
        let channel = self.senders[usize::from(peer)].lock().as_ref().map(|it| it.channel.clone());
        channel.filter(|channel| !channel.is_hung_up())
    }

    pub fn turnover(&self) -> Turnover {
        self.directory.lock().turnover
    }

    /// Tries to give `peer` a sender, and takes up its invitation if one waits.
    pub fn reach(&self, peer: u8) {
        let mut directory = self.directory.lock();
        self.accept(&mut directory);
        if self.senders[usize::from(peer)].lock().is_none() {
            self.connect(&mut directory, peer);
        }
    }

    pub fn take_added(&self) -> Vec<Arc<Channel>> {
        let mut directory = self.directory.lock();
        self.changed.store(false, Release);
        mem::take(&mut directory.added)
    }

    pub fn arm(&self) -> bool {
        // One that we have hung up on must not keep the thread awake. Its socket asks for attention.
        let directory = self.directory.lock();
        directory
            .channels
            .values()
            .all(|channel| channel.closed.load(Acquire) || channel.reader.arm())
    }

    /// Takes wake-ups and hang-ups, and returns whether there were any. Only the thread that sleeps on
    /// the link may do so: if another took its wake-up, it would stay asleep.
    pub fn attend(&self) -> bool {
        let mut directory = self.directory.lock();
        let mut events = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return false;
        };
        let (mut any, mut connecting) = (false, false);
        for descriptor in events.iter().map(|event| event.data.u64() as RawFd) {
            let Some(channel) = directory.channels.get(&descriptor) else {
                connecting = true;
                continue;
            };
            if !channel.take_wakeup() {
                self.close(&mut directory, descriptor);
            }
            any = true;
        }
        if connecting {
            self.accept(&mut directory);
        }
        any
    }

    fn connect(&self, directory: &mut Directory, peer: u8) {
        match Channel::connect(&self.slot, peer, &self.peek_table) {
            Ok(Some((channel, writer))) => self.add(directory, channel, writer),
            Ok(None) => directory.live &= !(1 << peer),
            // Its backlog is full, or this thread cannot connect. The next frame tries again.
            Err(_) => directory.live |= 1 << peer,
        }
    }

    fn accept(&self, directory: &mut Directory) {
        let Ok(listener) = self.slot.listener() else { return };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let accepted =
            std::iter::from_fn(|| Private::open(|| net::accept_with(listener, flags)).ok());
        let ungreeted = mem::take(&mut directory.ungreeted);
        ungreeted.iter().for_each(|socket| self.unwatch(socket.as_fd()));
        let accepted = Vec::from_iter(accepted.take(MAX_CONNECTIONS));
        let arrivals = &mut directory.turnover.arrivals;
        *arrivals = arrivals.wrapping_add(accepted.len() as u32);
        for socket in ungreeted.into_iter().chain(accepted.into_iter().filter(is_trusted)) {
            match Channel::accept(socket, &self.peek_table) {
                Greeting::Received(channel, writer) => self.add(directory, channel, writer),
                Greeting::NotYet(socket) if directory.ungreeted.len() < SLOTS => {
                    if self.watch(socket.as_fd(), EventFlags::empty()).is_ok() {
                        directory.ungreeted.push(socket);
                    }
                }
                Greeting::NotYet(_) | Greeting::Refused => {}
            }
        }
    }

    fn add(&self, directory: &mut Directory, channel: Arc<Channel>, writer: Writer) {
        let socket = channel.socket.as_fd();
        if directory.channels.len() >= MAX_CONNECTIONS
            || self.watch(socket, EventFlags::empty()).is_err()
        {
            return;
        }
        directory.channels.insert(socket.as_raw_fd(), channel.clone());
        directory.added.push(channel.clone());
        directory.live |= u128::from(channel.guests.is_none()) << channel.peer;
        self.changed.store(true, Release);

        // Moving from one live channel to another would reorder frames. But between strangers, only the
        // latest invitation is read.
        let is_invitation = channel.guests.is_some() || channel.standing == Standing::Invited;
        let mut sender = self.senders[usize::from(channel.peer)].lock();
        if is_invitation || sender.as_ref().is_none_or(|sender| sender.channel.is_hung_up()) {
            let is_plain = channel.guests.is_none() && channel.standing != Standing::Doubtful;
            *sender = Some(Sender { channel, writer, full_since: None, is_plain });
        }
    }

    /// The slot stays live until connecting finds it empty, since it may have a new device already.
    fn close(&self, directory: &mut Directory, descriptor: RawFd) {
        let Some(channel) = directory.channels.remove(&descriptor) else { return };
        self.unwatch(channel.socket.as_fd());
        directory.turnover.departures = directory.turnover.departures.wrapping_add(1);
        let mut sender = self.senders[usize::from(channel.peer)].lock();
        sender.take_if(|sender| Arc::ptr_eq(&sender.channel, &channel));
        channel.closed.store(true, Release);
        self.changed.store(true, Release);
    }

    fn watch(&self, socket: BorrowedFd<'_>, flags: EventFlags) -> io::Result<()> {
        let key = EventData::new_u64(socket.as_raw_fd() as u64);
        Ok(epoll::add(&self.epoll, socket, key, EventFlags::IN | flags)?)
    }

    /// Closing is not enough while a child that is about to exec has a copy.
    fn unwatch(&self, socket: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, socket);
    }
}
