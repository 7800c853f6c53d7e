//! Datagrams that have arrived, made into frames where they lie.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rfx_wire::{Encloser, Envelope, ICRC_LEN, Ip};

use super::messages::{self, Incoming, Route};
use super::relay::Relay;
use super::socket::RoceSocket;
use crate::sync::Mutex;
use crate::{Busy, Deliver, Interface, MAX_JUMBO_FRAME, RxQueue};

/// How many messages one call takes. Each holds a datagram, or up to 64 KiB of merged ones.
const INBOXES: usize = 8;
/// Room for the first frame's headers. Those of each later one overwrite the end of the one before.
const HEADROOM: usize = 64;
const INBOX: usize = HEADROOM + (1 << 16);

const _: () = assert!(MAX_JUMBO_FRAME <= Encloser::MAX_PAYLOAD);

pub struct Receiver {
    pub socket: Arc<RoceSocket>,
    /// The socket also gets what is sent to the host's other addresses, and broadcasts.
    addresses: Mutex<Arc<[IpAddr]>>,
    state: parking_lot::Mutex<State>,
}

struct State {
    inboxes: Box<[u8]>,
    relay: Relay,
}

impl Receiver {
    pub fn new(socket: Arc<RoceSocket>, interface: &Interface, relay: Relay) -> Self {
        let state = State { inboxes: vec![0; INBOXES * INBOX].into(), relay }.into();
        Self { socket, addresses: Mutex::new(interface.gid_addresses().collect()), state }
    }

    pub fn set_addresses(&self, interface: &Interface) {
        *self.addresses.lock() = interface.gid_addresses().collect();
    }
}

impl RxQueue for Receiver {
    /// Only the kernel can tell, and asking it costs as much as receiving.
    fn has_frames(&self) -> bool {
        true
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        let State { inboxes, relay } = &mut *self.state.try_lock().ok_or(Busy)?;
        let buffers = inboxes.chunks_exact_mut(INBOX).map(|inbox| &mut inbox[HEADROOM..]);
        let arrivals = messages::receive(self.socket.as_fd(), buffers);
        if arrivals.is_empty() {
            return Ok(0);
        }
        let (own, mut count) = (self.addresses.lock().clone(), 0);
        for (arrival, inbox) in arrivals.iter().zip(inboxes.chunks_exact_mut(INBOX)) {
            let Some(arrival @ Incoming { route, .. }) = arrival else { continue };
            if !(route.local.is_multicast() || own.contains(&route.local)) {
                continue;
            }
            self.socket.segmenters.hear(route.remote);
            // The local link vouches for a frame from our own address, so a forged one stays here.
            let may_relay = !own.contains(&route.remote.ip());
            each_frame(arrival, inbox, |frame| {
                if !may_relay || relay.pass_on(frame) {
                    deliver(frame);
                    count += 1;
                }
            });
        }
        Ok(count)
    }
}

/// A datagram that is too short or too long for any frame gives an empty one, to be counted as malformed.
fn each_frame(arrival: &Incoming, inbox: &mut [u8], mut take: impl FnMut(&[u8])) {
    let Some(envelope) = envelope(&arrival.route).filter(|_| arrival.segment > 0) else {
        return take(&[]);
    };
    let (mut encloser, headers) = (Encloser::new(&envelope), envelope.packet_offset());
    for start in (0..arrival.len).step_by(arrival.segment) {
        let len = arrival.segment.min(arrival.len - start);
        if (ICRC_LEN..=MAX_JUMBO_FRAME - headers).contains(&len) {
            let frame = &mut inbox[HEADROOM + start - headers..][..headers + len];
            encloser.enclose(frame);
            take(frame);
        } else {
            take(&[]);
        }
    }
}

fn envelope(route: &Route) -> Option<Envelope> {
    let ip = match (route.remote.ip(), route.local) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            Ip::V4 { source, destination, id: 0, dont_fragment: true }
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            Ip::V6 { source, destination, flow_label: 0 }
        }
        _ => return None,
    };
    Some(Envelope {
        source_mac: [0; 6],
        destination_mac: [0; 6],
        vlan: None,
        ip,
        traffic_class: route.traffic_class,
        hop_limit: route.hop_limit,
        source_port: route.remote.port(),
        udp_checksum: 0,
    })
}
