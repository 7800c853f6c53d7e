//! The steering program: RoCE for this device goes to its sockets, all else to the kernel.
//!
//! Datagrams go to the kernel too. Any host can send them, so the firewall must see them. Hellos are
//! the exception: they belong to a connection, and are steered as its other packets are.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use crate::Filter;
use crate::asm::{Assembler, Cond, Helper, Insn, Label, Reg, Size, TooLong};
use crate::layout::*;

const XDP_PASS: i32 = 2;

// Fields of `struct xdp_md`.
const MD_DATA: i16 = 0;
const MD_DATA_END: i16 = 4;
const MD_RX_QUEUE: i16 = 16;

/// The most bytes that are examined.
const HEADERS: i16 =
    MAC_ADDRESSES_LEN + VLAN_TAG_LEN + ETHERTYPE_LEN + IPV6_LEN + UDP_LEN + HELLO_STEERED_LEN;
/// Where their copy lies on the stack. Loads from there must be aligned, so the IP header is.
const COPY: i16 = -HEADERS;
const _: () = assert!((COPY + MAC_ADDRESSES_LEN + ETHERTYPE_LEN) % 4 == 0);

const CONTEXT: Reg = Reg::R6;
/// How many of the copied bytes lie from the cursor on.
const LEFT: Reg = Reg::R7;
/// The header being examined.
const CURSOR: Reg = Reg::R2;
const END: Reg = Reg::R3;
const FIELD: Reg = Reg::R4;
const LIMIT: Reg = Reg::R5;

/// Where the program reads a frame's headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Headers {
    InPlace,
    /// A frame of several buffers can have any part of them in the first. mlx5 puts none there.
    Copied,
}

/// Assembles a program that hands each frame to the first in the program array `slot`.
pub fn assemble_entry(slot: BorrowedFd<'_>) -> Result<Vec<Insn>, TooLong> {
    let mut asm = Assembler::default();
    asm.load_map(Reg::R2, slot);
    asm.set(Reg::R3, 0);
    asm.call(Helper::TailCall);
    asm.set(Reg::R0, XDP_PASS);
    asm.exit();
    asm.finish()
}

/// Assembles the program for `filter`, redirecting into the XSKMAP `sockets`.
pub fn assemble(
    filter: &Filter,
    sockets: BorrowedFd<'_>,
    headers: Headers,
) -> Result<Vec<Insn>, TooLong> {
    let mut asm = Assembler::default();
    let [pass, ipv6, grh, udp, bth] = [(); 5].map(|()| asm.label());
    let mut program = Steering { asm, pass, headers };

    program.find_headers();
    program.ethernet(filter);
    program.asm.jump_if(FIELD, Cond::Ne, network(ETHERTYPE_IPV4), ipv6);
    program.ipv4(filter);
    program.asm.jump(udp);

    program.asm.place(ipv6);
    program.asm.jump_if(FIELD, Cond::Ne, network(ETHERTYPE_IPV6), grh);
    program.ipv6(filter);
    program.asm.jump(udp);

    program.asm.place(grh);
    program.asm.jump_if(FIELD, Cond::Ne, network(ETHERTYPE_ROCE_V1), pass);
    program.ipv6_layout(PROTOCOL_BTH, filter.gids().map(|gid| gid.octets()));
    program.asm.jump(bth);

    program.asm.place(udp);
    program.udp();
    program.asm.place(bth);
    program.bth(filter);
    program.redirect(sockets);
    program.finish()
}

/// A 16-bit field as a load from the frame sees it.
fn network(value: u16) -> u32 {
    value.to_be().into()
}

/// Each method checks one header, leaves for `pass` if the frame is not ours, and otherwise moves
/// the cursor past it.
struct Steering {
    asm: Assembler,
    pass: Label,
    headers: Headers,
}

impl Steering {
    fn find_headers(&mut self) {
        let asm = &mut self.asm;
        asm.copy(CONTEXT, Reg::R1);
        if self.headers == Headers::InPlace {
            asm.load(Size::U32, CURSOR, CONTEXT, MD_DATA);
            return asm.load(Size::U32, END, CONTEXT, MD_DATA_END);
        }
        let is_short = asm.label();
        asm.call(Helper::FrameLength);
        asm.copy(LEFT, Reg::R0);
        asm.jump_if_wide(LEFT, Cond::Below, 1, self.pass);
        asm.jump_if_wide(LEFT, Cond::Below, HEADERS.into(), is_short);
        asm.set(LEFT, HEADERS.into());
        asm.place(is_short);
        // The verifier lets nothing be read that a copy of unknown length may leave unwritten.
        ((COPY & !7)..0).step_by(8).for_each(|at| asm.clear(Size::U64, Reg::Frame, at));
        asm.copy(Reg::R1, CONTEXT);
        asm.set(Reg::R2, 0);
        asm.copy(Reg::R3, Reg::Frame);
        asm.add(Reg::R3, COPY.into());
        asm.copy(Reg::R4, LEFT);
        asm.call(Helper::LoadBytes);
        asm.copy(CURSOR, Reg::Frame);
        asm.add(CURSOR, COPY.into());
    }

    /// Leaves the Ethertype in `FIELD`.
    fn ethernet(&mut self, filter: &Filter) {
        self.require_len(MAC_ADDRESSES_LEN + VLAN_TAG_LEN + ETHERTYPE_LEN);
        for (offset, pair) in (0..).step_by(2).zip(filter.mac.as_chunks().0) {
            self.require_u16(offset, u16::MAX, u16::from_be_bytes(*pair));
        }
        self.advance(MAC_ADDRESSES_LEN);

        let ethertype = self.asm.label();
        let untagged = if filter.vlan == 0 { ethertype } else { self.pass };
        self.asm.load(Size::U16, FIELD, CURSOR, 0);
        self.asm.jump_if(FIELD, Cond::Ne, network(ETHERTYPE_VLAN), untagged);
        self.require_u16(ETHERTYPE_LEN, VLAN_ID_MASK, filter.vlan);
        self.advance(VLAN_TAG_LEN);
        self.asm.load(Size::U16, FIELD, CURSOR, 0);

        self.asm.place(ethertype);
        self.advance(ETHERTYPE_LEN);
    }

    fn ipv4(&mut self, filter: &Filter) {
        self.require_len(IPV4_LEN);
        self.require_u8(0, u8::MAX, IPV4_WITHOUT_OPTIONS);
        self.require_u8(IPV4_PROTOCOL, u8::MAX, PROTOCOL_UDP);
        self.require_u16(IPV4_FRAGMENT, IPV4_FRAGMENT_MASK, 0);
        let addresses = filter.addresses.iter().filter_map(|address| match address {
            IpAddr::V4(address) => Some(address.octets()),
            IpAddr::V6(_) => None,
        });
        self.require_one_of(IPV4_DESTINATION, addresses);
        self.advance(IPV4_LEN);
    }

    fn ipv6(&mut self, filter: &Filter) {
        let addresses = filter.addresses.iter().filter_map(|address| match address {
            IpAddr::V4(_) => None,
            IpAddr::V6(address) => Some(address.octets()),
        });
        self.ipv6_layout(PROTOCOL_UDP, addresses);
    }

    fn ipv6_layout(&mut self, next_header: u8, addresses: impl Iterator<Item = [u8; 16]>) {
        self.require_len(IPV6_LEN);
        self.require_u8(0, 0xf0, 6 << 4);
        self.require_u8(IPV6_NEXT_HEADER, u8::MAX, next_header);
        self.require_one_of(IPV6_DESTINATION, addresses);
        self.advance(IPV6_LEN);
    }

    fn udp(&mut self) {
        self.require_len(UDP_LEN);
        self.require_u16(UDP_DESTINATION, u16::MAX, ROCE_PORT);
        self.advance(UDP_LEN);
    }

    fn bth(&mut self, filter: &Filter) {
        let [datagram, qpn] = [(); 2].map(|()| self.asm.label());
        self.require_len(BTH_DESTINATION + 4);
        self.asm.load(Size::U8, FIELD, CURSOR, 0);
        self.asm.and(FIELD, SERVICE_MASK.into());
        self.asm.jump_if(FIELD, Cond::Eq, SERVICE_UD.into(), datagram);
        self.load_u32(BTH_DESTINATION);
        self.asm.jump(qpn);

        self.asm.place(datagram);
        self.hello();

        self.asm.place(qpn);
        self.asm.and(FIELD, QPN_MASK.cast_signed());
        self.asm.jump_if(FIELD, Cond::Below, *filter.qpns.start(), self.pass);
        self.asm.jump_if(FIELD, Cond::Above, *filter.qpns.end(), self.pass);
    }

    /// Leaves the addressee's QPN in `FIELD`.
    fn hello(&mut self) {
        self.require_len(HELLO_STEERED_LEN);
        for Pattern { offset, mask, value } in HELLO {
            self.load_u32(offset);
            self.asm.and(FIELD, mask.cast_signed());
            self.asm.jump_if(FIELD, Cond::Ne, value, self.pass);
        }
        let [refusal, done] = [(); 2].map(|()| self.asm.label());
        self.load_u32(HELLO_OUTCOME);
        self.asm.and(FIELD, HELLO_OUTCOME_MASK.cast_signed());
        self.asm.jump_if(FIELD, Cond::Above, HELLO_ANSWER, refusal);
        self.load_u32(HELLO_TO);
        self.asm.jump(done);
        self.asm.place(refusal);
        self.load_u32(HELLO_FROM);
        self.asm.place(done);
    }

    fn redirect(&mut self, sockets: BorrowedFd<'_>) {
        self.asm.load(Size::U32, Reg::R2, CONTEXT, MD_RX_QUEUE);
        self.asm.load_map(Reg::R1, sockets);
        // The verdict for a queue that has no socket.
        self.asm.set(Reg::R3, XDP_PASS);
        self.asm.call(Helper::RedirectMap);
        self.asm.exit();
    }

    fn finish(mut self) -> Result<Vec<Insn>, TooLong> {
        self.asm.place(self.pass);
        self.asm.set(Reg::R0, XDP_PASS);
        self.asm.exit();
        self.asm.finish()
    }

    fn advance(&mut self, len: i16) {
        self.asm.add(CURSOR, len.into());
        if self.headers == Headers::Copied {
            self.asm.add(LEFT, (-len).into());
        }
    }

    /// Loads a big-endian word into `FIELD`.
    fn load_u32(&mut self, offset: i16) {
        if offset % 4 == 0 {
            self.asm.load(Size::U32, FIELD, CURSOR, offset);
            return self.asm.swap_u32(FIELD);
        }
        self.asm.set(FIELD, 0);
        for at in offset..offset + 4 {
            self.asm.load(Size::U8, LIMIT, CURSOR, at);
            self.asm.append_byte(FIELD, LIMIT);
        }
    }

    fn require_len(&mut self, len: i16) {
        if self.headers == Headers::Copied {
            return self.asm.jump_if_wide(LEFT, Cond::Below, len.into(), self.pass);
        }
        self.asm.copy(LIMIT, CURSOR);
        self.asm.add(LIMIT, len.into());
        self.asm.jump_if_reg(LIMIT, Cond::Above, END, self.pass);
    }

    fn require_u8(&mut self, offset: i16, mask: u8, value: u8) {
        self.asm.load(Size::U8, FIELD, CURSOR, offset);
        if mask != u8::MAX {
            self.asm.and(FIELD, mask.into());
        }
        self.asm.jump_if(FIELD, Cond::Ne, value.into(), self.pass);
    }

    fn require_u16(&mut self, offset: i16, mask: u16, value: u16) {
        self.asm.load(Size::U16, FIELD, CURSOR, offset);
        if mask != u16::MAX {
            self.asm.and(FIELD, mask.to_be().into());
        }
        self.asm.jump_if(FIELD, Cond::Ne, network(value), self.pass);
    }

    fn require_one_of<const N: usize>(
        &mut self,
        offset: i16,
        addresses: impl Iterator<Item = [u8; N]>,
    ) {
        let found = self.asm.label();
        for address in addresses {
            let next = self.asm.label();
            for (offset, word) in (offset..).step_by(4).zip(address.as_chunks().0) {
                self.asm.load(Size::U32, FIELD, CURSOR, offset);
                self.asm.jump_if(FIELD, Cond::Ne, u32::from_ne_bytes(*word), next);
            }
            self.asm.jump(found);
            self.asm.place(next);
        }
        // Always taken. With no addresses, a plain jump would leave unreachable code behind it,
        // which the verifier refuses.
        self.asm.set(FIELD, 0);
        self.asm.jump_if(FIELD, Cond::Eq, 0, self.pass);
        self.asm.place(found);
    }
}
