//! What a capture can hold that may hide RDMA traffic and is not read.

use std::fmt::{self, Display, Formatter};

use super::layers::MAX_HEADERS;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unread {
    InfiniBand,
    Link(u16),
    Erf(u8),
    Gre(u16),
    Tunnel(&'static str),
    Encrypted(&'static str),
    Samples,
    Fragment,
    TooDeep,
}

impl Unread {
    pub fn remedy(self) -> &'static str {
        match self {
            Self::InfiniBand | Self::Samples => "open it in Wireshark",
            Self::Link(_) | Self::Erf(_) => "capture Ethernet, Linux cooked or bare IP frames",
            Self::Gre(_) | Self::Tunnel(_) | Self::TooDeep => {
                "cut the outer headers off with `editcap -C`"
            }
            Self::Encrypted(_) => "capture where the frames are not encrypted",
            Self::Fragment => "capture without a filter on ports",
        }
    }
}

impl Display for Unread {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::InfiniBand => f.write_str("native InfiniBand"),
            Self::Link(number) => {
                let name = match number {
                    9 | 50 | 51 => " (PPP)",
                    105 | 119 | 127 | 163 => " (Wi-Fi)",
                    147..=162 => " (private use)",
                    189 | 220 | 249 => " (USB)",
                    192 => " (PPI)",
                    239 => " (NFLOG)",
                    242 => " (IP over InfiniBand)",
                    252 => " (Wireshark's exported PDUs)",
                    253 => " (netlink)",
                    258 => " (Apple's PKTAP)",
                    _ => "",
                };
                write!(f, "link type {number}{name}")
            }
            Self::Erf(kind) => write!(f, "ERF records of type {kind}"),
            Self::Gre(protocol) => write!(f, "GRE with protocol {protocol:#06x}"),
            Self::Tunnel(what) | Self::Encrypted(what) => f.write_str(what),
            Self::Samples => f.write_str("sFlow samples"),
            Self::Fragment => f.write_str("later fragments of IP datagrams"),
            Self::TooDeep => write!(f, "frames with more than {MAX_HEADERS} headers"),
        }
    }
}
