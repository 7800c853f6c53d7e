//! Echoes: answering those of other hosts, and waiting for the replies to our own.

use std::net::Ipv6Addr;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use rfx_link::Slot;
use rfx_link::sync::Mutex;
use rfx_transport::Time;
use rfx_wire::cm::QPN;
use rfx_wire::{Echo, EchoKind, Envelope, Frame, Headers, Mtu, UDP_PORT};

use crate::counters::Stat;
use crate::network::{Address, AddressVector, CountedLink, LinkKind};
use crate::nic::Nic;
use crate::port::gid_of;

/// The payload that makes an echo as long as the longest packet of this path MTU. Of the headers
/// that such a packet has, an echo has a BTH and a DETH.
pub(crate) fn payload_len(mtu: Mtu) -> usize {
    mtu.bytes() as usize + Headers::MAX_LEN - rfx_wire::Bth::LEN - 8
}

/// Replies are paid for from a budget of this many bytes, which grows back in `RECOVERY`. Otherwise a
/// stranger could have them sent anywhere at any rate, or fill the socket with ones that cannot leave.
const BUDGET: u32 = 64 << 10;
const RECOVERY: Duration = Duration::from_secs(2);

/// With its time of arrival.
type Reply = (Echo, Time);

#[derive(Debug, Default)]
pub(crate) struct Echoes {
    /// The transaction that is awaited, and where its reply goes.
    awaited: Mutex<Option<(u64, SyncSender<Reply>)>>,
    /// When the budget is whole again.
    paid_until: Mutex<Time>,
}

impl Echoes {
    /// Sends `request`, and returns where its reply will come. An earlier one is given up.
    pub fn ask(
        &self,
        nic: &Nic,
        av: &AddressVector,
        request: &Echo,
        len: usize,
    ) -> Receiver<Reply> {
        let (sender, receiver) = sync_channel(1);
        *self.awaited.lock() = Some((request.transaction, sender));
        send(nic, nic.links().towards(av), (av, UDP_PORT), request, len);
        receiver
    }

    pub fn awaits(&self, echo: &Echo) -> bool {
        self.awaited
            .lock()
            .as_ref()
            .is_some_and(|(transaction, _)| *transaction == echo.transaction)
    }

    /// Takes the `echo` in `frame`, or says why it is dropped.
    #[cold]
    pub fn receive(&self, nic: &Nic, now: Time, frame: &Frame, echo: Echo) -> Result<(), Stat> {
        if echo.kind == EchoKind::Request {
            let is_ours = is_ours_to_answer(nic, frame, &echo);
            return if is_ours && self.pay(now, frame.packet.payload.len()) {
                reply(nic, frame, echo)
            } else {
                Ok(())
            };
        }
        if let Some((_, sender)) =
            self.awaited.lock().take_if(|(awaited, _)| *awaited == echo.transaction)
        {
            // The batch that has the reply can be older than the request.
            let _ = sender.try_send((echo, nic.now()));
        }
        Ok(())
    }

    /// Returns whether the budget has room for a reply of `len` bytes, and for its copy.
    fn pay(&self, now: Time, len: usize) -> bool {
        let mut paid_until = self.paid_until.lock();
        let until = now.max(*paid_until) + RECOVERY * (len + Echo::LEN) as u32 / BUDGET;
        let has_room = until <= now + RECOVERY;
        if has_room {
            *paid_until = until;
        }
        has_room
    }
}

/// Whether an address of the frame is not the one that its sender wrote, so that its ICRC cannot fit.
pub(crate) fn is_translated(frame: &Frame, echo: &Echo) -> bool {
    let [source, destination] = gids(&frame.envelope);
    match echo.kind {
        EchoKind::Request => [source, destination] != [echo.asker, echo.asked],
        _ => echo.kind == EchoKind::Reply && [destination, source] != echo.seen,
    }
}

/// The reply is as long as the request, and so tries the way back too.
fn reply(nic: &Nic, frame: &Frame, request: Echo) -> Result<(), Stat> {
    let Frame { envelope, packet } = frame;
    let (port, seen, len) = (nic.port(), gids(envelope), packet.payload.len());
    let index = port.index_of(envelope.ip.destination()).ok_or(Stat::UnknownQp)?;
    if envelope.ip.is_roce_v1()
        || envelope.ip.source().is_multicast()
        || len > payload_len(Mtu::B4096)
    {
        return Err(Stat::Malformed);
    }
    let av = nic.network.resolve_via(&Address::new(seen[0], index), QPN, QPN, envelope.source_mac);
    let (av, path_mtu) = (&av.or(Err(Stat::ForeignSource))?, port.active_mtu.bytes() as u16);
    let reply = &Echo { kind: EchoKind::Reply, seen, path_mtu, ..request };
    send(nic, nic.links().towards(av), (av, UDP_PORT), reply, len);
    // No service with a well-known port is to be sent anything on a stranger's word.
    if let Some(offload) = nic.links().offload.as_ref().filter(|_| request.witness_port >= 1024) {
        send(nic, offload, (av, request.witness_port), reply, Echo::LEN);
    }
    Ok(())
}

/// One of the interface's devices answers. Each request chooses anew, so a stopped one spoils only some.
fn is_ours_to_answer(nic: &Nic, frame: &Frame, request: &Echo) -> bool {
    // A frame whose ICRC is wrong is not passed on to the others that share the UDP port.
    let is_only_ours = nic.links().in_use.kind == LinkKind::Udp && is_translated(frame, request);
    is_only_ours || nic.slot.is_first_live_from(request.transaction as u8 % Slot::COUNT)
}

/// Echoes go from port 4791 at once, where a connection gets to only if a stateful firewall is in its way.
fn send(
    nic: &Nic,
    link: &CountedLink,
    (av, source_port): (&AddressVector, u16),
    echo: &Echo,
    len: usize,
) {
    let envelope = Envelope { source_port, ..av.envelope };
    let sent = link.link.tx(0).transmit(QPN.get(), rfx_link::MAX_FRAME, 1, &mut |frame| {
        let len = echo.emit(len, &mut frame[envelope.packet_offset()..]);
        Some(envelope.seal(frame, len))
    });
    nic.stats.add(link.sent, sent);
    link.link.tx(0).flush();
}

fn gids(envelope: &Envelope) -> [Ipv6Addr; 2] {
    [envelope.ip.source(), envelope.ip.destination()].map(gid_of)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_requests_gets_a_trickle_of_replies() {
        let echoes = Echoes::default();
        let each_millisecond = (0..10_000).map(|ms| Time(0) + Duration::from_millis(ms));
        let replies = each_millisecond.filter(|&now| echoes.pay(now, 4096 - Echo::LEN)).count();
        assert_eq!(replies, 16 + 8 * 10 - 1);
    }
}
