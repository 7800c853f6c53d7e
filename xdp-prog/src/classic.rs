//! The filter as classic BPF, which a socket takes without privilege.
//!
//! A load beyond the end of a frame refuses it. The kernel has already taken any VLAN tag out.

use std::net::IpAddr;

use libc::{
    BPF_B, BPF_H, BPF_JGE, BPF_JGT, BPF_W, SKF_AD_OFF, SKF_AD_VLAN_TAG, SKF_AD_VLAN_TAG_PRESENT,
    SKF_NET_OFF, sock_filter,
};

use crate::Filter;
use crate::classic_asm::Code;
use crate::layout::*;

const SOURCE_MAC: i16 = 6;
const IP: i16 = MAC_ADDRESSES_LEN + ETHERTYPE_LEN;
/// In the first byte of a MAC address.
const GROUP_BIT: u8 = 1;

impl Filter {
    /// A packet socket's filter. Besides what the steering program takes, it keeps the device's
    /// datagrams, and what every device on the interface must see: frames for QP1 other than
    /// hellos, multicast from other hosts, and pause frames.
    pub fn for_packet_socket(&self) -> Vec<sock_filter> {
        let mut code = Code::default();
        code.load(BPF_H, MAC_ADDRESSES_LEN).if_equal(ETHERTYPE_MAC_CONTROL, Code::keep);
        code.load(BPF_W, SKF_AD_OFF + SKF_AD_VLAN_TAG_PRESENT);
        code.unless_equal(0, |code| {
            code.load(BPF_W, SKF_AD_OFF + SKF_AD_VLAN_TAG).and(VLAN_ID_MASK);
        });
        code.require(self.vlan);

        code.load(BPF_H, MAC_ADDRESSES_LEN);
        code.if_equal(ETHERTYPE_IPV4, |code| self.ipv4(code));
        code.if_equal(ETHERTYPE_ROCE_V1, |code| self.grh(code));
        code.require(ETHERTYPE_IPV6);
        self.ipv6(&mut code);
        code.finish()
    }

    /// A raw UDP socket's filter. It keeps multicast, connection management, echoes and the device's
    /// datagrams.
    pub fn for_raw_socket(&self, ipv6: bool) -> Vec<sock_filter> {
        let mut code = Code::default();
        // Only on an IPv4 socket does the datagram start with its IP header.
        let (udp, destination, group_bits) = if ipv6 {
            (0, IPV6_DESTINATION, [0xffu8, 0xff])
        } else {
            code.load(BPF_B, 0).require(IPV4_WITHOUT_OPTIONS);
            (IPV4_LEN, IPV4_DESTINATION, [0xf0, 0xe0])
        };
        let bth = udp + UDP_LEN;
        code.load(BPF_H, udp + UDP_DESTINATION).require(ROCE_PORT);
        code.load(BPF_B, bth).and(SERVICE_MASK).require(SERVICE_UD);
        code.load(BPF_B, SKF_NET_OFF + i32::from(destination)).and(group_bits[0]);
        code.if_equal(group_bits[1], Code::keep);
        code.load(BPF_W, bth + BTH_DESTINATION).and(QPN_MASK);
        code.if_equal(MANAGEMENT_QP, |code| {
            code.load(BPF_B, bth + MANAGEMENT_CLASS).if_equal(CLASS_CM, Code::keep);
            code.load(BPF_H, bth + MANAGEMENT_ATTRIBUTE).require(ATTRIBUTE_ECHO);
            code.keep();
        });
        self.own_queue_pair(&mut code);
        code.keep();
        code.finish()
    }

    fn ipv4(&self, code: &mut Code) {
        code.load(BPF_B, IP).require(IPV4_WITHOUT_OPTIONS);
        code.load(BPF_B, IP + IPV4_PROTOCOL).require(PROTOCOL_UDP);
        code.load(BPF_H, IP + IPV4_FRAGMENT).and(IPV4_FRAGMENT_MASK).require(0u8);
        code.load(BPF_H, IP + IPV4_LEN + UDP_DESTINATION).require(ROCE_PORT);
        code.load(BPF_B, IP + IPV4_DESTINATION).and(0xf0u8);
        code.if_equal(0xe0u8, |code| self.multicast(code));
        self.unicast(code, IP + IPV4_LEN + UDP_LEN);
        for address in &self.addresses {
            if let IpAddr::V4(address) = address {
                code.if_bytes(IP + IPV4_DESTINATION, &address.octets(), Code::keep);
            }
        }
        code.refuse();
    }

    fn ipv6(&self, code: &mut Code) {
        code.load(BPF_B, IP).and(0xf0u8).require(6u8 << 4);
        code.load(BPF_B, IP + IPV6_NEXT_HEADER).require(PROTOCOL_UDP);
        code.load(BPF_H, IP + IPV6_LEN + UDP_DESTINATION).require(ROCE_PORT);
        code.load(BPF_B, IP + IPV6_DESTINATION);
        code.if_equal(0xffu8, |code| self.multicast(code));
        self.unicast(code, IP + IPV6_LEN + UDP_LEN);
        for address in &self.addresses {
            if let IpAddr::V6(address) = address {
                code.if_bytes(IP + IPV6_DESTINATION, &address.octets(), Code::keep);
            }
        }
        code.refuse();
    }

    fn grh(&self, code: &mut Code) {
        code.load(BPF_B, IP + IPV6_NEXT_HEADER).require(PROTOCOL_BTH);
        code.load(BPF_B, 0).and(GROUP_BIT).if_equal(GROUP_BIT, |code| self.multicast(code));
        self.unicast(code, IP + IPV6_LEN);
        for gid in self.gids() {
            code.if_bytes(IP + IPV6_DESTINATION, &gid.octets(), Code::keep);
        }
        code.refuse();
    }

    /// A switch may reflect this host's own frames, which came by the local path already.
    fn multicast(&self, code: &mut Code) {
        code.if_bytes(SOURCE_MAC, &self.mac, Code::refuse);
        code.keep();
    }

    /// Checks all but the IP address.
    fn unicast(&self, code: &mut Code, bth: i16) {
        for (offset, pair) in (0i16..).step_by(2).zip(self.mac.as_chunks().0) {
            code.load(BPF_H, offset).require(u16::from_be_bytes(*pair));
        }
        code.load(BPF_W, bth + BTH_DESTINATION).and(QPN_MASK);
        code.unless_equal(MANAGEMENT_QP, |code| self.own_queue_pair(code));
        code.if_equal(MANAGEMENT_QP, |code| self.own_hello(code, bth));
    }

    /// Refuses the frame if it is a hello for another device's queue pair.
    fn own_hello(&self, code: &mut Code, bth: i16) {
        code.if_hello(bth, &|code| self.own_queue_pair(code));
    }

    /// Refuses the frame unless the QPN that was last loaded is the device's.
    fn own_queue_pair(&self, code: &mut Code) {
        code.branch(BPF_JGE, *self.qpns.start(), 1, 0).refuse();
        code.branch(BPF_JGT, *self.qpns.end(), 0, 1).refuse();
    }
}
