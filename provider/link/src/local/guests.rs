//! What may pass on a channel to a process that we do not trust.
//!
//! Such a process could forge any frame, and must not read those of others. So only the frames pass
//! of queue pairs that our program has connected to its own. Nothing does for QP1, datagrams or groups.
//!
//! A frame does not name the queue pair that sent it. So a guest's queue pair is admitted only if all
//! of ours that are connected to its number were meant for that guest.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use rfx_wire::delivery::{self, OffloadSignal};
use rfx_wire::{Extension, FrameView, Hello, PacketView};

use super::channel::Channel;
use crate::sync::Mutex;
use crate::{MANAGEMENT_QP, Origin};

/// A queue pair's number with the serial number of a connection, since it can be in several.
type Key = (u32, u64);

/// The queue pairs that are admitted on one channel.
#[derive(Debug, Default)]
pub struct Guests(Mutex<Pairs>);

#[derive(Debug, Default)]
struct Pairs {
    ours: BTreeSet<Key>,
    theirs: BTreeSet<Key>,
}

/// All of a device's connections within the host, to guests or not.
#[derive(Debug, Default)]
pub struct Connections(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    by_peer: BTreeMap<Key, Connection>,
    serial: u64,
}

#[derive(Debug)]
struct Connection {
    ours: u32,
    /// The channel that it is admitted on, if its peer is a guest.
    channel: Weak<Channel>,
}

/// Lets the frames of one connection pass until it is dropped. A guest's channel ends with its last.
#[derive(Debug)]
pub struct Admission {
    connections: Arc<Connections>,
    key: Key,
    origin: Origin,
}

/// Why a connection to a queue pair of `user` is not admitted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// Neither process trusts the other.
    Stranger { user: u32 },
    /// Our queue pair `qpn` is still connected to an earlier holder of the number.
    Stale { user: u32, qpn: u32 },
}

impl Connections {
    /// Records a connection. `find` gives the peer's user and its channel, if it is a guest. No
    /// connection comes or goes meanwhile.
    pub fn admit(
        self: &Arc<Self>,
        (ours, theirs): (u32, u32),
        find: impl FnOnce() -> Result<Option<(u32, Arc<Channel>)>, Refusal>,
    ) -> Result<Admission, Refusal> {
        let mut table = self.0.lock();
        table.serial += 1;
        let (key, mut connection) =
            ((theirs, table.serial), Connection { ours, channel: Weak::new() });
        if let Some((user, channel)) = find()?
            && let Some(guests) = &channel.guests
        {
            connection.channel = Arc::downgrade(&channel);
            let mut others = table.by_peer.range(keys_of(theirs)).map(|(_, other)| other);
            if let Some(stale) = others
                .find(|other| other.ours != ours && !other.channel.ptr_eq(&connection.channel))
            {
                hang_up_if_unused(&channel, guests);
                return Err(Refusal::Stale { user, qpn: stale.ours });
            }
            let mut pairs = guests.0.lock();
            pairs.ours.insert((ours, table.serial));
            pairs.theirs.insert(key);
        }
        table.by_peer.insert(key, connection);
        Ok(Admission { connections: self.clone(), key, origin: Origin::here() })
    }
}

impl Guests {
    pub fn may_send(&self, frame: &[u8]) -> bool {
        addressee(frame).is_some_and(|qpn| has(&self.0.lock().theirs, qpn))
    }

    pub fn may_deliver(&self, frame: &[u8]) -> bool {
        addressee(frame).is_some_and(|qpn| has(&self.0.lock().ours, qpn))
    }
}

/// The one connected queue pair that the device would give a frame to. A path's frames can be for any.
fn addressee(frame: &[u8]) -> Option<u32> {
    let view = FrameView::check_envelope(frame).ok()?;
    let opcode = view.opcode();
    if view.is_multicast() || delivery::is_frame(opcode) || OffloadSignal::of(opcode).is_some() {
        return None;
    }
    let packet = PacketView::parse(view.packet()).ok()?;
    match packet.dest_qp().get() {
        MANAGEMENT_QP => Hello::from_packet(&packet.packet()).map(|hello| hello.addressee().get()),
        qpn => (!packet.has(Extension::Deth)).then_some(qpn),
    }
}

fn keys_of(qpn: u32) -> RangeInclusive<Key> {
    (qpn, 0)..=(qpn, u64::MAX)
}

fn has(set: &BTreeSet<Key>, qpn: u32) -> bool {
    set.range(keys_of(qpn)).next().is_some()
}

fn hang_up_if_unused(channel: &Channel, guests: &Guests) {
    if guests.0.lock().ours.is_empty() {
        channel.hang_up();
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        // A forked child drops its copy, and the fork may have caught the lock held.
        if self.origin.is_inherited() {
            return;
        }
        let mut table = self.connections.0.lock();
        if let Some(Connection { ours, channel }) = table.by_peer.remove(&self.key)
            && let Some(channel) = channel.upgrade()
            && let Some(guests) = &channel.guests
        {
            let mut pairs = guests.0.lock();
            pairs.ours.remove(&(ours, self.key.1));
            pairs.theirs.remove(&self.key);
            drop(pairs);
            hang_up_if_unused(&channel, guests);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::channel::tests::with_guest;
    use super::*;

    const USER: u32 = 1000;

    #[test]
    fn a_channel_ends_with_its_last_admission() {
        let (connections, [(ours, _), (theirs, _)]) = (Arc::<Connections>::default(), with_guest());
        let admit = |pair| connections.admit(pair, || Ok(Some((USER, ours.clone())))).unwrap();
        for admission in [(2, 7), (3, 7), (3, 8)].map(admit) {
            assert!(!theirs.is_hung_up());
            drop(admission);
        }
        assert!(ours.is_hung_up() && theirs.is_hung_up());
    }

    #[test]
    fn a_number_is_refused_while_a_queue_pair_is_connected_to_its_earlier_holder() {
        let connections = Arc::<Connections>::default();
        let [(earlier, _), _] = with_guest();
        for holder in [None, Some((USER, earlier))] {
            let stale = connections.admit((2, 7), || Ok(holder)).unwrap();
            let admit = |pair| {
                let [(ours, _), (theirs, _)] = with_guest();
                let result = connections.admit(pair, || Ok(Some((USER, ours.clone()))));
                assert_eq!(theirs.is_hung_up(), result.is_err());
                result.err()
            };
            assert_eq!(admit((3, 7)), Some(Refusal::Stale { user: USER, qpn: 2 }));
            assert_eq!([admit((3, 8)), admit((2, 7))], [None; 2]);
            drop(stale);
            assert_eq!(admit((3, 7)), None);
        }
    }
}
