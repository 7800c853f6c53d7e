//! The CM's messages. "Local" is always the sender's side.

use core::net::Ipv6Addr;

use super::field::{Field, Opaque, Span};
use crate::{Psn, Qpn};

/// The bytes that follow the management header.
pub(super) type Data = [u8; 232];

/// Each field is given as `byte + bit, width in bits`.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident = $attribute:literal {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $byte:literal $(+ $bit:literal)?, $width:expr;)*
    })*) => {
        /// What a datagram says.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Message {
            $($name($name),)*
        }

        impl Message {
            pub(super) fn decode(attribute: u16, data: &Data) -> Option<Self> {
                match attribute {
                    $($attribute => Some($name::decode(data).into()),)*
                    _ => None,
                }
            }

            /// Returns the attribute ID. `data` must be all zeros.
            pub(super) fn encode(&self, data: &mut Data) -> u16 {
                match self {
                    $(Self::$name(message) => {
                        $(message.$field.put(data, Span { start: $byte * 8 $(+ $bit)?, width: $width });)*
                        $attribute
                    })*
                }
            }
        }

        $(
            $(#[$doc])*
            #[derive(Debug, Clone, Copy, PartialEq, Eq)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type,)*
            }

            impl $name {
                fn decode(data: &Data) -> Self {
                    Self {
                        $($field: Field::get(data, Span { start: $byte * 8 $(+ $bit)?, width: $width }),)*
                    }
                }
            }

            impl Default for $name {
                fn default() -> Self {
                    Self::decode(&[0; _])
                }
            }

            impl From<$name> for Message {
                fn from(message: $name) -> Self {
                    Self::$name(message)
                }
            }
        )*
    };
}

messages! {
    /// A request for a connection. Timeouts are 4.096 µs × 2^value.
    Req = 0x10 {
        local_id: u32 = 0, 32;
        /// Whose enhanced connection options the attribute modifier holds.
        vendor: u32 = 5, 24;
        service: u64 = 8, 64;
        guid: u64 = 16, 64;
        qkey: u32 = 28, 32;
        qpn: Qpn = 32, 24;
        responder_resources: u8 = 35, 8;
        initiator_depth: u8 = 39, 8;
        remote_cm_timeout: u8 = 43, 5;
        /// With `extended_transport`: see [`Req::transport`].
        basic_transport: u8 = 43 + 5, 2;
        flow_control: bool = 43 + 7, 1;
        /// The first PSN that the sender expects to *receive*.
        psn: Psn = 44, 24;
        local_cm_timeout: u8 = 47, 5;
        /// For the requesters of both sides.
        retry_count: u8 = 47 + 5, 3;
        pkey: u16 = 48, 16;
        mtu: u8 = 50, 4;
        /// For the requester of the side that *receives* this message.
        rnr_retry: u8 = 50 + 5, 3;
        max_cm_retries: u8 = 51, 4;
        srq: bool = 51 + 4, 1;
        extended_transport: u8 = 51 + 5, 3;
        local_lid: u16 = 52, 16;
        remote_lid: u16 = 54, 16;
        local_gid: Ipv6Addr = 56, 128;
        remote_gid: Ipv6Addr = 72, 128;
        flow_label: u32 = 88, 20;
        rate: u8 = 91 + 2, 6;
        traffic_class: u8 = 92, 8;
        hop_limit: u8 = 93, 8;
        service_level: u8 = 94, 4;
        subnet_local: bool = 94 + 4, 1;
        ack_timeout: u8 = 95, 5;
        alternate_path: Opaque<44> = 96, 44 * 8;
        private: Opaque<92> = 140, 92 * 8;
    }

    /// A REQ or REP has arrived, and its answer will take a while.
    Mra = 0x11 {
        local_id: u32 = 0, 32;
        remote_id: u32 = 4, 32;
        /// One of [`subject`](super::subject).
        subject: u8 = 8, 2;
        service_timeout: u8 = 9, 5;
        private: Opaque<222> = 10, 222 * 8;
    }

    /// A refusal.
    Rej = 0x12 {
        local_id: u32 = 0, 32;
        remote_id: u32 = 4, 32;
        /// One of [`subject`](super::subject).
        subject: u8 = 8, 2;
        detail_len: u8 = 9, 7;
        /// Such as those of [`reason`](super::reason).
        reason: u16 = 10, 16;
        detail: Opaque<72> = 12, 72 * 8;
        private: Opaque<148> = 84, 148 * 8;
    }

    /// The acceptance of a REQ.
    Rep = 0x13 {
        local_id: u32 = 0, 32;
        remote_id: u32 = 4, 32;
        qkey: u32 = 8, 32;
        qpn: Qpn = 12, 24;
        vendor_high: u8 = 15, 8;
        /// Where an XRC target gives its number, in place of `qpn`.
        xrc_qpn: Qpn = 16, 24;
        vendor_middle: u8 = 19, 8;
        /// The first PSN that the sender expects to *receive*.
        psn: Psn = 20, 24;
        vendor_low: u8 = 23, 8;
        responder_resources: u8 = 24, 8;
        initiator_depth: u8 = 25, 8;
        ack_delay: u8 = 26, 5;
        /// 0 accepts the alternate path, if there is one, and 1 does not support it.
        failover: u8 = 26 + 5, 2;
        flow_control: bool = 26 + 7, 1;
        /// For the requester of the side that *receives* this message.
        rnr_retry: u8 = 27, 3;
        srq: bool = 27 + 3, 1;
        guid: u64 = 28, 64;
        private: Opaque<196> = 36, 196 * 8;
    }

    /// Ready to use: the answer to a REP.
    Rtu = 0x14 {
        local_id: u32 = 0, 32;
        remote_id: u32 = 4, 32;
        private: Opaque<224> = 8, 224 * 8;
    }

    /// A request to disconnect.
    Dreq = 0x15 {
        local_id: u32 = 0, 32;
        remote_id: u32 = 4, 32;
        remote_qpn: Qpn = 8, 24;
        private: Opaque<220> = 12, 220 * 8;
    }

    /// The answer to a DREQ.
    Drep = 0x16 {
        local_id: u32 = 0, 32;
        remote_id: u32 = 4, 32;
        private: Opaque<224> = 8, 224 * 8;
    }

    /// Asks which datagram queue pair provides a service.
    SidrReq = 0x17 {
        request_id: u32 = 0, 32;
        pkey: u16 = 4, 16;
        service: u64 = 8, 64;
        private: Opaque<216> = 16, 216 * 8;
    }

    /// The answer to a SIDR REQ.
    SidrRep = 0x18 {
        request_id: u32 = 0, 32;
        /// Such as those of [`status`](super::status).
        status: u8 = 4, 8;
        detail_len: u8 = 5, 8;
        vendor_high: u16 = 6, 16;
        qpn: Qpn = 8, 24;
        vendor_low: u8 = 11, 8;
        service: u64 = 12, 64;
        qkey: u32 = 20, 32;
        detail: Opaque<72> = 24, 72 * 8;
        private: Opaque<136> = 96, 136 * 8;
    }
}
