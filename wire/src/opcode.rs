//! Opcodes, and the headers that each one carries.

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

    const fn layout(self, service: Service) -> Layout {
        let request = !self.is_response();
        let has_range = matches!(
            self,
            WriteFirst | WriteOnly | WriteOnlyImm | ReadRequest | Flush | AtomicWrite
        );
        let has_immediate = matches!(self, SendLastImm | SendOnlyImm | WriteLastImm | WriteOnlyImm);
        Layout::empty()
            .with(Layout::RDETH, matches!(service, Service::Rd))
            .with(Layout::DETH, request && matches!(service, Service::Rd | Service::Ud))
            .with(Layout::XRCETH, request && matches!(service, Service::Xrc))
            .with(Layout::FETH, matches!(self, Flush))
            .with(Layout::RETH, has_range)
            .with(Layout::ATOMIC, matches!(self, CompareSwap | FetchAdd))
            .with(Layout::AETH, !request && !matches!(self, ReadResponseMiddle))
            .with(Layout::ATOMIC_ACK, matches!(self, AtomicAck))
            .with(Layout::IMMEDIATE, has_immediate)
            .with(Layout::IETH, matches!(self, SendLastInvalidate | SendOnlyInvalidate))
    }
}

/// The first byte of a BTH. Any value is one, also a reserved or vendor's value.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Opcode(pub u8);

bitflags::bitflags! {
    /// Which extension headers follow the BTH.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Layout: u16 {
        const RDETH = 1 << 0;
        const DETH = 1 << 1;
        const XRCETH = 1 << 2;
        const FETH = 1 << 3;
        const RETH = 1 << 4;
        const ATOMIC = 1 << 5;
        const AETH = 1 << 6;
        const ATOMIC_ACK = 1 << 7;
        const IMMEDIATE = 1 << 8;
        const IETH = 1 << 9;
        const DIGEST = 1 << 10;
    }
}

impl Layout {
    const fn with(self, header: Self, present: bool) -> Self {
        if present { self.union(header) } else { self }
    }
}

/// What an opcode stands for. Each packet is asked several times, so it is worked out only once.
#[derive(Clone, Copy)]
struct Meaning {
    service: Option<Service>,
    operation: Option<Operation>,
    layout: Layout,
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
        match (service, operation) {
            (Some(known), Some(op)) if op.is_defined_for(known) => {
                let layout = op.layout(known).with(Layout::DIGEST, opcode.has_digest());
                Self { service, operation, layout }
            }
            _ => Self { service, operation: None, layout: Layout::empty() },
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
        MEANINGS[usize::from(self.0)].service
    }

    /// `None` for an opcode that its service reserves.
    #[inline]
    pub fn operation(self) -> Option<Operation> {
        MEANINGS[usize::from(self.0)].operation
    }

    #[inline]
    pub(crate) fn layout(self) -> Layout {
        MEANINGS[usize::from(self.0)].layout
    }
}
