//! Opcodes, and the headers that each one carries.

use crate::Marks;

/// The transport service: an opcode's top three bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Rc = 0x00,
    Uc = 0x20,
    Rd = 0x40,
    Ud = 0x60,
    Xrc = 0xa0,
}

/// Where a packet lies in its message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Position {
    // The values are a bit for "first" and a bit for "last".
    Middle = 0,
    First = 1,
    Last = 2,
    Only = 3,
}

impl Position {
    #[inline]
    pub const fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    #[inline]
    pub const fn is_first(self) -> bool {
        self as u8 & Self::First as u8 != 0
    }

    #[inline]
    pub const fn is_last(self) -> bool {
        self as u8 & Self::Last as u8 != 0
    }
}

macro_rules! operations {
    ($($name:ident = $code:literal,)*) => {
        /// What a packet does: an opcode's low five bits.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Operation {
            $($name = $code,)*
        }

        impl Operation {
            #[inline]
            const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

operations! {
    SendFirst = 0x00,
    SendMiddle = 0x01,
    SendLast = 0x02,
    SendLastImm = 0x03,
    SendOnly = 0x04,
    SendOnlyImm = 0x05,
    WriteFirst = 0x06,
    WriteMiddle = 0x07,
    WriteLast = 0x08,
    WriteLastImm = 0x09,
    WriteOnly = 0x0a,
    WriteOnlyImm = 0x0b,
    ReadRequest = 0x0c,
    ReadResponseFirst = 0x0d,
    ReadResponseMiddle = 0x0e,
    ReadResponseLast = 0x0f,
    ReadResponseOnly = 0x10,
    Ack = 0x11,
    AtomicAck = 0x12,
    CompareSwap = 0x13,
    FetchAdd = 0x14,
    Resync = 0x15,
    SendLastInvalidate = 0x16,
    SendOnlyInvalidate = 0x17,
    Flush = 0x1c,
    AtomicWrite = 0x1d,
}

use Operation::*;

/// A bit for each of `operations`. Asking such a set takes no branch, where a `match` takes several.
const fn set(operations: &[Operation]) -> u32 {
    match operations {
        [] => 0,
        [first, rest @ ..] => 1 << *first as u8 | set(rest),
    }
}

impl Operation {
    /// A SEND packet. Only the last of a message carries the immediate.
    #[inline]
    pub const fn send(position: Position, immediate: bool) -> Self {
        match (position, immediate) {
            (Position::First, _) => SendFirst,
            (Position::Middle, _) => SendMiddle,
            (Position::Last, false) => SendLast,
            (Position::Last, true) => SendLastImm,
            (Position::Only, false) => SendOnly,
            (Position::Only, true) => SendOnlyImm,
        }
    }

    /// A packet of a SEND that invalidates a key. Only the last carries that.
    #[inline]
    pub const fn send_invalidate(position: Position) -> Self {
        match position {
            Position::Last => SendLastInvalidate,
            Position::Only => SendOnlyInvalidate,
            _ => Self::send(position, false),
        }
    }

    /// A WRITE packet. Only the last of a message carries the immediate.
    #[inline]
    pub const fn write(position: Position, immediate: bool) -> Self {
        match (position, immediate) {
            (Position::First, _) => WriteFirst,
            (Position::Middle, _) => WriteMiddle,
            (Position::Last, false) => WriteLast,
            (Position::Last, true) => WriteLastImm,
            (Position::Only, false) => WriteOnly,
            (Position::Only, true) => WriteOnlyImm,
        }
    }

    #[inline]
    pub const fn read_response(position: Position) -> Self {
        match position {
            Position::First => ReadResponseFirst,
            Position::Middle => ReadResponseMiddle,
            Position::Last => ReadResponseLast,
            Position::Only => ReadResponseOnly,
        }
    }

    #[inline]
    pub const fn position(self) -> Position {
        const FIRST: u32 = set(&[SendFirst, WriteFirst, ReadResponseFirst]);
        const MIDDLE: u32 = set(&[SendMiddle, WriteMiddle, ReadResponseMiddle]);
        const LAST: u32 = set(&[SendLast, SendLastImm, SendLastInvalidate])
            | set(&[WriteLast, WriteLastImm, ReadResponseLast]);
        Position::new(!self.is_in(MIDDLE | LAST), !self.is_in(FIRST | MIDDLE))
    }

    #[inline]
    const fn is_in(self, set: u32) -> bool {
        set >> self as u8 & 1 != 0
    }

    #[inline]
    pub const fn is_send(self) -> bool {
        const PLAIN: u32 = set(&[SendFirst, SendMiddle, SendLast, SendOnly]);
        self.is_in(const { PLAIN | set(&[SendLastImm, SendOnlyImm, SendLastInvalidate, SendOnlyInvalidate]) })
    }

    #[inline]
    pub const fn is_write(self) -> bool {
        matches!(self as u8, 0x06..=0x0b)
    }

    #[inline]
    pub const fn is_read_response(self) -> bool {
        matches!(self as u8, 0x0d..=0x10)
    }

    /// Whether it travels from a responder to a requester.
    #[inline]
    pub const fn is_response(self) -> bool {
        self.is_read_response() || matches!(self, Ack | AtomicAck)
    }

    const fn is_defined_for(self, service: Service) -> bool {
        match service {
            Service::Rc | Service::Xrc => !matches!(self, Resync),
            Service::Uc => self as u8 <= WriteOnlyImm as u8,
            Service::Rd => self as u8 <= Resync as u8 || matches!(self, Flush | AtomicWrite),
            Service::Ud => matches!(self, SendOnly | SendOnlyImm),
        }
    }

    const fn has(self, extension: Extension, service: Service) -> bool {
        let request = !self.is_response();
        match extension {
            Extension::Rdeth => matches!(service, Service::Rd),
            Extension::Deth => request && matches!(service, Service::Rd | Service::Ud),
            Extension::Xrceth => request && matches!(service, Service::Xrc),
            Extension::Feth => matches!(self, Flush),
            Extension::Reth => matches!(
                self,
                WriteFirst | WriteOnly | WriteOnlyImm | ReadRequest | Flush | AtomicWrite
            ),
            Extension::Atomic => matches!(self, CompareSwap | FetchAdd),
            Extension::Aeth => !request && !matches!(self, ReadResponseMiddle),
            Extension::AtomicAck => matches!(self, AtomicAck),
            Extension::Immediate => {
                matches!(self, SendLastImm | SendOnlyImm | WriteLastImm | WriteOnlyImm)
            }
            Extension::Ieth => matches!(self, SendLastInvalidate | SendOnlyInvalidate),
            Extension::Digest => false,
        }
    }
}

/// The first byte of a BTH. Any value is one, also a reserved or vendor's value.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Opcode(pub u8);

/// The headers that may follow the BTH, in wire order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extension {
    Rdeth,
    Deth,
    Xrceth,
    Feth,
    Reth,
    Atomic,
    Aeth,
    AtomicAck,
    Immediate,
    Ieth,
    Digest,
}

impl Extension {
    /// Each, with its length.
    const ALL: [(Self, u8); 11] = [
        (Self::Rdeth, 4),
        (Self::Deth, 8),
        (Self::Xrceth, 4),
        (Self::Feth, 4),
        (Self::Reth, 16),
        (Self::Atomic, 28),
        (Self::Aeth, 4),
        (Self::AtomicAck, 8),
        (Self::Immediate, 4),
        (Self::Ieth, 4),
        (Self::Digest, 8),
    ];
    /// The sum of those lengths.
    pub(crate) const ALL_LEN: usize = 92;
}

/// What an opcode stands for. Each packet is asked several times, so it is worked out only once.
#[derive(Debug, Clone, Copy)]
#[repr(align(32))]
pub(crate) struct Meaning {
    pub opcode: Opcode,
    pub service: Option<Service>,
    pub operation: Option<Operation>,
    pub may_be_marked: bool,
    pub is_first: bool,
    pub is_last: bool,
    pub is_send: bool,
    pub is_write: bool,
    pub is_response: bool,
    /// It is a SEND, WRITE or ACK of RC, with no digest and no key to invalidate.
    pub is_plain: bool,
    /// How far behind the BTH each [`Extension`] starts, and where the last ends.
    pub offsets: [u8; Extension::ALL.len()],
    pub extensions_len: u8,
}

static MEANINGS: [Meaning; 256] = {
    let mut all = [Meaning::of(Opcode(0)); 256];
    let mut code = 0;
    while code < all.len() {
        all[code] = Meaning::of(Opcode(code as u8));
        code += 1;
    }
    all
};

impl Meaning {
    /// The offset of a header that the opcode does not call for.
    pub const ABSENT: u8 = u8::MAX;

    const fn of(opcode: Opcode) -> Self {
        let operation = Operation::from_code(opcode.0 & 0x1f);
        let service = match opcode.0 & 0xe0 {
            0x00 => Some(Service::Rc),
            0x20 => Some(Service::Uc),
            0x40 => Some(Service::Rd),
            0x60 => Some(Service::Ud),
            0xa0 => Some(Service::Xrc),
            Opcode::DIGESTED if !matches!(operation, None | Some(Ack | Resync)) => {
                Some(Service::Rc)
            }
            _ => None,
        };
        let reserved = Self {
            opcode,
            service,
            operation: None,
            may_be_marked: Marks::fit(opcode.0),
            is_first: false,
            is_last: false,
            is_send: false,
            is_write: false,
            is_response: false,
            is_plain: false,
            offsets: [Self::ABSENT; _],
            extensions_len: 0,
        };
        match (service, operation) {
            (Some(service), Some(operation)) if operation.is_defined_for(service) => {
                reserved.defined_as(service, operation)
            }
            _ => reserved,
        }
    }

    const fn defined_as(mut self, service: Service, operation: Operation) -> Self {
        let mut index = 0;
        while index < Extension::ALL.len() {
            let (extension, len) = Extension::ALL[index];
            let is_digest = matches!(extension, Extension::Digest) && self.opcode.has_digest();
            if is_digest || operation.has(extension, service) {
                self.offsets[extension as usize] = self.extensions_len;
                self.extensions_len += len;
            }
            index += 1;
        }
        Self {
            operation: Some(operation),
            is_first: operation.position().is_first(),
            is_last: operation.position().is_last(),
            is_send: operation.is_send(),
            is_write: operation.is_write(),
            is_response: operation.is_response(),
            is_plain: self.opcode.0 <= WriteOnlyImm as u8 || self.opcode.0 == Ack as u8,
            ..self
        }
    }
}

impl Opcode {
    /// A congestion notification. Its 16 reserved bytes parse as payload.
    pub const CNP: Self = Self(0x81);

    /// The vendor's opcodes from here on mirror those of RC, and add a digest to their headers.
    const DIGESTED: u8 = 0xc0;

    /// The mirror of an RC opcode. An ACK has none.
    #[inline]
    pub const fn with_digest(self) -> Self {
        Self(self.0 | Self::DIGESTED)
    }

    #[inline]
    pub const fn has_digest(self) -> bool {
        self.0 & 0xe0 == Self::DIGESTED
    }

    /// The opcode that this one mirrors, or else itself.
    #[inline]
    pub const fn without_digest(self) -> Self {
        if self.has_digest() { Self(self.0 & 0x1f) } else { self }
    }

    #[inline]
    pub const fn new(service: Service, operation: Operation) -> Self {
        Self(service as u8 | operation as u8)
    }

    #[inline]
    pub fn service(self) -> Option<Service> {
        self.meaning().service
    }

    /// `None` for an opcode that its service reserves.
    #[inline]
    pub fn operation(self) -> Option<Operation> {
        self.meaning().operation
    }

    #[inline(always)]
    pub(crate) fn meaning(self) -> &'static Meaning {
        &MEANINGS[usize::from(self.0)]
    }
}
