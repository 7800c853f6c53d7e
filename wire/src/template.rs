//! An envelope as bytes, written once for all the frames that take the same way.

use smoltcp::wire::{ETHERNET_HEADER_LEN, IPV4_HEADER_LEN, IPV6_HEADER_LEN, UDP_HEADER_LEN};

use crate::frame::VLAN_TAG_LEN;
use crate::header::{get, put};
use crate::{Envelope, Ip, UDP_PORT, icrc};

const PLAIN_IP_OFFSET: usize = 14;
const V4_LEN: usize = IPV4_HEADER_LEN + UDP_HEADER_LEN;
const V6_LEN: usize = IPV6_HEADER_LEN + UDP_HEADER_LEN;

/// The headers of a frame with an empty packet. Only the lengths and the checksum change.
#[derive(Debug, Clone, Copy)]
pub struct Template {
    ethernet: [u8; ETHERNET_HEADER_LEN + VLAN_TAG_LEN],
    /// The network header, and any UDP header.
    headers: [u8; V6_LEN],
    form: Form,
    ip_offset: u8,
    packet_offset: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Form {
    V4,
    V6,
    Grh,
}

impl Template {
    #[inline]
    pub fn new(envelope: &Envelope) -> Self {
        let (mut ethernet, mut headers) = ([0; _], [0; _]);
        envelope.emit_ethernet(&mut ethernet);
        envelope.emit_ip(&mut headers, (envelope.ip.udp_len() + icrc::LEN) as u16);
        let (form, udp) = match envelope.ip {
            Ip::V4 { .. } => (Form::V4, IPV4_HEADER_LEN),
            Ip::V6 { .. } => (Form::V6, IPV6_HEADER_LEN),
            Ip::Grh { .. } => (Form::Grh, IPV6_HEADER_LEN),
        };
        put(&mut headers, udp, envelope.source_port);
        put(&mut headers, udp + 2, UDP_PORT);
        put(&mut headers, udp + 6, envelope.udp_checksum);
        let (ip_offset, packet_offset) = (envelope.ip_offset(), envelope.packet_offset());
        Self {
            ethernet,
            headers,
            form,
            ip_offset: ip_offset as u8,
            packet_offset: packet_offset as u8,
        }
    }

    /// As [`Envelope::packet_offset`].
    #[inline]
    pub fn packet_offset(&self) -> usize {
        self.packet_offset.into()
    }

    /// As [`Envelope::seal`].
    #[inline(always)]
    pub fn seal(&self, frame: &mut [u8], packet_len: usize) -> usize {
        self.write::<true>(frame, packet_len)
    }

    /// As [`Self::seal`], but it leaves the ICRC's four bytes as they are.
    #[inline(always)]
    pub fn enclose(&self, frame: &mut [u8], packet_len: usize) -> usize {
        self.write::<false>(frame, packet_len)
    }

    #[inline(always)]
    fn write<const ICRC: bool>(&self, frame: &mut [u8], packet_len: usize) -> usize {
        // Only untagged IPv4 has this offset. With all of them known, few bounds are left to check.
        const PLAIN: (usize, usize) = (PLAIN_IP_OFFSET, PLAIN_IP_OFFSET + V4_LEN);
        if self.packet_offset() == PLAIN.1 {
            self.write_as::<ICRC>(Form::V4, PLAIN, frame, packet_len)
        } else {
            self.write_in_any_form::<ICRC>(frame, packet_len)
        }
    }

    #[inline(never)]
    fn write_in_any_form<const ICRC: bool>(&self, frame: &mut [u8], packet_len: usize) -> usize {
        let offsets = (self.ip_offset.into(), self.packet_offset());
        self.write_as::<ICRC>(self.form, offsets, frame, packet_len)
    }

    #[inline(always)]
    fn write_as<const ICRC: bool>(
        &self,
        form: Form,
        (ip_offset, packet_offset): (usize, usize),
        frame: &mut [u8],
        packet_len: usize,
    ) -> usize {
        let packet_len = usize::from(packet_len as u16);
        let end = packet_offset + packet_len;
        let (frame, trailer) = frame.split_at_mut(end);
        // Where there is no tag, the network header overwrites the last four bytes.
        frame[..self.ethernet.len()].copy_from_slice(&self.ethernet);
        let datagram = &mut frame[ip_offset..];
        let carried = |udp_len| (udp_len + packet_len + icrc::LEN) as u16;
        let variant = if form == Form::V4 {
            let headers = &mut datagram[..V4_LEN];
            headers.copy_from_slice(&self.headers[..V4_LEN]);
            put(headers, 2, carried(V4_LEN));
            // The header's sum grows by the packet's length, so its complement shrinks by that.
            let (sum, carry) =
                (!get::<u16, 2>(&self.headers, 10)).overflowing_add(packet_len as u16);
            put(headers, 10, !(sum + u16::from(carry)));
            put(headers, IPV4_HEADER_LEN + 4, carried(UDP_HEADER_LEN));
            &icrc::V4
        } else if form == Form::V6 {
            let headers = &mut datagram[..V6_LEN];
            headers.copy_from_slice(&self.headers);
            put(headers, 4, carried(UDP_HEADER_LEN));
            put(headers, IPV6_HEADER_LEN + 4, carried(UDP_HEADER_LEN));
            &icrc::V6
        } else {
            datagram[..IPV6_HEADER_LEN].copy_from_slice(&self.headers[..IPV6_HEADER_LEN]);
            put(datagram, 4, carried(0));
            &icrc::GRH
        };
        if ICRC {
            trailer[..icrc::LEN].copy_from_slice(&icrc::compute(datagram, variant));
        }
        end + icrc::LEN
    }
}

#[cfg(test)]
mod tests {
    use core::net::Ipv4Addr;

    use smoltcp::wire::Ipv4Packet;

    use super::*;

    #[test]
    fn the_patched_checksum_is_the_one_that_smoltcp_computes() {
        let mut frame = [0; 200];
        for id in 0..=u16::MAX {
            let (source, destination) = (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2));
            let envelope = Envelope {
                source_mac: [2; 6],
                destination_mac: [4; 6],
                vlan: None,
                ip: Ip::V4 { source, destination, id, dont_fragment: true },
                traffic_class: 2,
                hop_limit: 64,
                source_port: 0xc000,
                udp_checksum: 0,
            };
            Template::new(&envelope).seal(&mut frame, 128);
            let mut header = Ipv4Packet::new_unchecked(&mut frame[ETHERNET_HEADER_LEN..]);
            let ours = header.checksum();
            header.fill_checksum();
            assert_eq!(ours, header.checksum(), "with id {id}");
        }
    }
}
