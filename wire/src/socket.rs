//! Frames that pass through a UDP socket, whose headers the kernel writes and strips.
//!
//! The ICRC covers the UDP source port and the IPv4 ID. A sender knows what the kernel will put there,
//! and corrects the ICRC. A receiver is not shown the ID, and works it out from the ICRC.

use rfx_crc::Shift;
use smoltcp::wire::{IPV4_HEADER_LEN, Ipv4Packet, UDP_HEADER_LEN};

use crate::header::{get, put};
use crate::{Envelope, ICRC_LEN, Ip, Template};

/// Where the ID lies in an IPv4 header.
const ID: usize = 4;

/// Corrects the ICRCs of UDP payloads of one length, for a change to one field of their headers.
#[derive(Debug, Clone, Copy)]
pub struct Restamper(Shift);

impl Restamper {
    /// For the ID of an IPv4 header.
    pub fn of_id(payload_len: usize) -> Self {
        Self::of_field(IPV4_HEADER_LEN - ID + UDP_HEADER_LEN, payload_len)
    }

    pub fn of_source_port(payload_len: usize) -> Self {
        Self::of_field(UDP_HEADER_LEN, payload_len)
    }

    /// The field starts `ahead` bytes before the payload.
    fn of_field(ahead: usize, payload_len: usize) -> Self {
        Self(Shift::forward(ahead + payload_len - ICRC_LEN))
    }

    /// Makes the ICRC fit the field with these `bits` flipped. A second call undoes the first.
    pub fn flip(self, payload: &mut [u8], bits: u16) {
        let icrc = payload.last_chunk_mut().expect("it ends with an ICRC");
        *icrc = (u32::from_le_bytes(*icrc) ^ self.0.apply(bits.swap_bytes().into())).to_le_bytes();
    }
}

/// Puts headers before the payloads of datagrams that came the same way.
#[derive(Debug, Clone, Copy)]
pub struct Encloser {
    template: Template,
    /// Where an IPv4 header starts.
    v4: Option<usize>,
    /// The way from the ICRC back to the ID, in a frame of this length.
    to_id: Option<(usize, Shift)>,
}

impl Encloser {
    /// The longest payload.
    pub const MAX_PAYLOAD: usize = Shift::LIMIT - Envelope::MAX_OVERHEAD;

    /// An IPv4 envelope has an ID of 0.
    pub fn new(envelope: &Envelope) -> Self {
        let v4 = matches!(envelope.ip, Ip::V4 { .. }).then(|| envelope.ip_offset());
        Self { template: Template::new(envelope), v4, to_id: None }
    }

    /// `frame` is room for the headers, and then a payload that holds at least an ICRC. That stays as it
    /// is, so the frame passes its check only if some ID fits it: one in 65,536 damaged ones does.
    pub fn enclose(&mut self, frame: &mut [u8]) {
        let end = frame.len() - ICRC_LEN;
        let icrc = |frame: &[u8]| get::<u32, 4>(frame, end).swap_bytes();
        let received = icrc(frame);
        self.template.seal(frame, end - self.template.packet_offset());
        let difference = received ^ icrc(frame);
        put(frame, end, received.swap_bytes());
        let Some(ip) = self.v4.filter(|_| difference != 0) else { return };

        self.to_id.take_if(|(len, _)| *len != frame.len());
        let (_, shift) =
            self.to_id.get_or_insert_with(|| (frame.len(), Shift::backward(end - ip - ID)));
        if let Ok(id) = u16::try_from(shift.apply(difference)) {
            let mut header = Ipv4Packet::new_unchecked(&mut frame[ip..]);
            header.set_ident(id.swap_bytes());
            header.fill_checksum();
        }
    }
}

#[cfg(test)]
mod tests {
    use core::net::{Ipv4Addr, Ipv6Addr};

    use super::*;
    use crate::{Error, FrameView};

    fn envelope(v4: bool, id: u16, source_port: u16) -> Envelope {
        let (source, destination) = (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2));
        let v6 = |last| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last);
        Envelope {
            source_mac: [0; 6],
            destination_mac: [0; 6],
            vlan: None,
            ip: match v4 {
                true => Ip::V4 { source, destination, id, dont_fragment: true },
                false => Ip::V6 { source: v6(1), destination: v6(2), flow_label: 0 },
            },
            traffic_class: 2,
            hop_limit: 64,
            source_port,
            udp_checksum: 0,
        }
    }

    fn sealed(envelope: &Envelope, packet_len: usize) -> ([u8; 9300], usize) {
        let mut frame = core::array::from_fn(|at| (at * 7) as u8);
        let len = envelope.seal(&mut frame, packet_len);
        (frame, len)
    }

    fn cases() -> impl Iterator<Item = (bool, u16, usize)> {
        let ids = |v4| [0, 1, 63, 0x1234, 0xffff].map(|id| (v4, id));
        let lens = |(v4, id)| [12, 16, 1036, 4140, 9184].map(|len| (v4, id, len));
        [true, false].into_iter().flat_map(ids).flat_map(lens)
    }

    #[test]
    fn a_restamped_frame_is_as_one_that_was_sealed_so() {
        for (v4, id, packet_len) in cases() {
            let before = Envelope { vlan: (id == 1).then_some(5), ..envelope(v4, 9, 0xc123) };
            let after = Envelope { vlan: before.vlan, ..envelope(v4, id, 4791) };
            let ((mut frame, len), (expected, _)) =
                (sealed(&before, packet_len), sealed(&after, packet_len));
            let payload = &mut frame[before.packet_offset()..len];
            Restamper::of_source_port(payload.len()).flip(payload, 0xc123 ^ 4791);
            if v4 {
                Restamper::of_id(payload.len()).flip(payload, 9 ^ id);
            }
            assert_eq!(*payload, expected[after.packet_offset()..len]);
        }
    }

    #[test]
    fn an_enclosed_payload_is_the_frame_that_was_sent() {
        let mut enclosers = [false, true].map(|v4| Encloser::new(&envelope(v4, 0, 0xc123)));
        for (v4, id, packet_len) in cases() {
            let sent = envelope(v4, id, 0xc123);
            let (expected, len) = sealed(&sent, packet_len);
            let mut frame = expected;
            frame[..sent.packet_offset()].fill(0x55);
            enclosers[usize::from(v4)].enclose(&mut frame[..len]);
            assert_eq!(frame[..len], expected[..len]);
        }
    }

    #[test]
    fn no_id_hides_a_flipped_bit() {
        let sent = envelope(true, 0x1234, 0xc123);
        let (mut frame, len) = sealed(&sent, 9184);
        let mut encloser = Encloser::new(&envelope(true, 0, 0xc123));
        // The ICRC does not cover the BTH's fifth byte.
        for at in (sent.packet_offset()..len).filter(|at| *at != sent.packet_offset() + 4) {
            for bit in 0..8 {
                frame[at] ^= 1 << bit;
                encloser.enclose(&mut frame[..len]);
                assert_eq!(FrameView::check(&frame[..len]).err(), Some(Error::Icrc));
                frame[at] ^= 1 << bit;
            }
        }
    }
}
