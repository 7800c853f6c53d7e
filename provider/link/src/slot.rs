//! A device's share of an interface: a slot, which forms the top bits of its QP numbers, and names.
//!
//! Both are abstract Unix socket addresses. Those belong to a network namespace, and the kernel
//! frees them however their holder ends. It does the same for locks on the namespace's own file, which
//! stand for *numbers*: any count of those takes one descriptor.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::fork::Private;
use crate::sync::Mutex;
use crate::{Error, Interface, sys};

/// The bits of a 24-bit number that lie below its slot.
const LOW_BITS: u32 = 17;
const LOW_MASK: u32 = (1 << LOW_BITS) - 1;
/// No interface has this index.
const NO_INTERFACE: u32 = 0;
/// Room for every other device to connect at once.
const BACKLOG: i32 = 2 * Slot::COUNT as i32;

/// Use it from threads in the network namespace where it was taken.
#[derive(Debug)]
pub struct Slot {
    number: u8,
    scope: Scope,
}

#[derive(Debug)]
enum Scope {
    /// Others connect to the listener. The marker lets them look for us without waking us.
    Interface {
        index: u32,
        listener: Private<OwnedFd>,
        _marker: Claim,
        /// The network namespace's file. Without `/proc` there is none, and numbers are names.
        namespace: Option<Arc<Private<File>>>,
    },
    Process(Names),
}

type Names = Arc<Mutex<HashSet<String>>>;

/// A name that no other device on the interface can have until this is dropped.
#[derive(Debug)]
#[must_use = "dropping it frees the name"]
pub struct Claim(Holder);

#[derive(Debug)]
enum Holder {
    Kernel { _socket: Private<OwnedFd> },
    Byte(Arc<Private<File>>, i64),
    Process(Names, String),
}

impl Slot {
    /// How many devices can be open on one interface.
    pub const COUNT: u8 = 1 << (24 - LOW_BITS);

    /// How many low bits of a number lie below its slot.
    pub(crate) const SHIFT: u32 = LOW_BITS;

    /// Takes a free slot at random, so that a successor seldom has its predecessor's.
    pub fn take(interface: &Interface) -> Result<Self, Error> {
        let first = getrandom::u32().unwrap_or(0) as u8;
        for number in (0..Self::COUNT).map(|step| first.wrapping_add(step) % Self::COUNT) {
            let taken = Self::try_take(interface.index, number);
            if let Some(slot) = taken.map_err(Error::system("take a slot on the interface"))? {
                return Ok(slot);
            }
        }
        Err(Error::NoSlot { interface: interface.name.clone() })
    }

    fn try_take(index: u32, number: u8) -> io::Result<Option<Self>> {
        let address = slot_address(index, number)?;
        let Some(marker) = Claim::bind(&address)? else { return Ok(None) };
        let Some(listener) = bind(SocketType::SEQPACKET, &address)? else { return Ok(None) };
        net::listen(&listener, BACKLOG)?;
        let namespace = match Private::open(|| File::open("/proc/thread-self/ns/net")) {
            Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => None,
            opened => Some(Arc::new(opened?)),
        };
        let scope = Scope::Interface { index, listener, _marker: marker, namespace };
        Ok(Some(Self { number, scope }))
    }

    /// The slot of a device that has no interface, and shares nothing.
    pub fn alone() -> Self {
        Self { number: 0, scope: Scope::Process(Names::default()) }
    }

    pub fn number(&self) -> u8 {
        self.number
    }

    /// The slot that a 24-bit number, such as a QPN, belongs to. Higher bits are ignored.
    pub fn of(id: u32) -> u8 {
        (id >> LOW_BITS) as u8 % Self::COUNT
    }

    /// The 24-bit number in this slot that has the low 17 bits of `bits`.
    pub fn id(&self, bits: u32) -> u32 {
        u32::from(self.number) << LOW_BITS | bits & LOW_MASK
    }

    /// The QP numbers in this slot, without those reserved for management and multicast.
    pub fn qpns(&self) -> RangeInclusive<u32> {
        self.id(0).max(2)..=self.id(LOW_MASK).min(0xff_fffe)
    }

    /// Whether no device on the interface has a lower slot. That device answers the connection
    /// requests that are for none of them.
    pub fn is_lowest_live(&self) -> bool {
        self.is_first_live_from(0)
    }

    /// Whether this is the first slot with a device, counting up from `start` and on from 0.
    pub fn is_first_live_from(&self, start: u8) -> bool {
        let earlier = (start..Self::COUNT).chain(0..start).take_while(|&it| it != self.number);
        match &self.scope {
            Scope::Interface { index, .. } => {
                !any_is_bound(earlier.flat_map(|number| slot_address(*index, number)))
            }
            Scope::Process(_) => true,
        }
    }

    /// How many devices the interface with this index has, and whether one has its AF_XDP queues.
    pub(crate) fn census(index: u32) -> (usize, bool) {
        let Ok(names) = NameReader::new(index) else { return (0, false) };
        let live = (0..Self::COUNT).filter(|&number| names.is_bound(slot_address(index, number)));
        (live.count(), names.has("xdp"))
    }

    /// Whether a device on the interface has slot `number`, this one included.
    pub fn is_live(&self, number: u8) -> bool {
        match &self.scope {
            Scope::Interface { index, .. } => any_is_bound(slot_address(*index, number)),
            Scope::Process(_) => number == self.number,
        }
    }

    /// Takes `name`, of up to 80 bytes, unless a device on the interface has it, this one included.
    pub fn claim(&self, name: &str) -> io::Result<Option<Claim>> {
        match &self.scope {
            Scope::Interface { index, .. } => Claim::bind(&name_address(*index, name)?),
            Scope::Process(names) => {
                let free = names.lock().insert(name.into());
                Ok(free.then(|| Claim(Holder::Process(names.clone(), name.into()))))
            }
        }
    }

    /// Whether a device on the interface has `name`, this one included.
    pub fn is_claimed(&self, name: &str) -> bool {
        match &self.scope {
            Scope::Interface { index, .. } => any_is_bound(name_address(*index, name)),
            Scope::Process(names) => names.lock().contains(name),
        }
    }

    /// Takes `number`, unless another device on the interface has it. The kernel searches a list, in
    /// which numbers that follow each other share an entry.
    pub fn claim_number(&self, number: u32) -> io::Result<Option<Claim>> {
        // The file opens only for reading, so its locks can be shared. The name keeps two devices
        // from both finding the number free.
        let name = self.claim(&number_name(number))?;
        let Some((file, offset)) = self.byte_of(number).filter(|_| name.is_some()) else {
            return Ok(name);
        };
        if sys::is_byte_locked(file.as_fd(), offset)? {
            return Ok(None);
        }
        sys::lock_byte(file.as_fd(), offset, true)?;
        Ok(Some(Claim(Holder::Byte(file.clone(), offset))))
    }

    /// Shows a `number` of ours to the devices that have no `/proc`, at the cost of a descriptor.
    pub fn publish_number(&self, number: u32) -> io::Result<Option<Claim>> {
        self.claim(&number_name(number))
    }

    /// Whether another device on the interface has `number`, which this one does not have.
    pub fn is_number_claimed(&self, number: u32) -> bool {
        let is_locked = |(file, offset): (&Arc<Private<File>>, _)| {
            sys::is_byte_locked(file.as_fd(), offset).unwrap_or(true)
        };
        self.is_claimed(&number_name(number)) || self.byte_of(number).is_some_and(is_locked)
    }

    fn byte_of(&self, number: u32) -> Option<(&Arc<Private<File>>, i64)> {
        let Scope::Interface { index, namespace, .. } = &self.scope else { return None };
        Some((namespace.as_ref()?, i64::from(*index) << 32 | i64::from(number)))
    }

    /// For asking about many names.
    pub(crate) fn names(&self) -> io::Result<NameReader> {
        match &self.scope {
            Scope::Interface { index, .. } => NameReader::new(*index),
            Scope::Process(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// As [`Self::claim`], among the devices of all interfaces.
    pub(crate) fn claim_everywhere(name: &str) -> io::Result<Option<Claim>> {
        Claim::bind(&name_address(NO_INTERFACE, name)?)
    }

    pub(crate) fn is_any_claimed_everywhere(mut names: impl Iterator<Item = String>) -> bool {
        NameReader::new(NO_INTERFACE).is_ok_and(|reader| names.any(|name| reader.has(&name)))
    }

    /// Where the other devices' connections arrive.
    pub(crate) fn listener(&self) -> io::Result<BorrowedFd<'_>> {
        match &self.scope {
            Scope::Interface { listener, .. } => Ok(listener.as_fd()),
            Scope::Process(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Connects to the device in slot `number`, if there is one. It need not be running.
    pub(crate) fn connect(&self, number: u8) -> io::Result<Option<Private<OwnedFd>>> {
        let Scope::Interface { index, listener, .. } = &self.scope else { return Ok(None) };
        let socket = socket(SocketType::SEQPACKET)?;
        // Any thread may transmit. In another namespace, the address would be another device's.
        if sys::namespace(socket.as_fd()) != sys::namespace(listener.as_fd()) {
            return Err(Errno::XDEV.into());
        }
        match net::connect(&socket, &slot_address(*index, number)?) {
            Ok(()) => Ok(Some(socket)),
            Err(Errno::CONNREFUSED) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

/// Tells which names of an interface are taken, through one socket.
pub(crate) struct NameReader {
    interface: u32,
    socket: Private<OwnedFd>,
}

impl NameReader {
    fn new(interface: u32) -> io::Result<Self> {
        Ok(Self { interface, socket: socket(SocketType::DGRAM)? })
    }

    pub fn has(&self, name: &str) -> bool {
        self.is_bound(name_address(self.interface, name))
    }

    /// It connects to the address, since binding it would keep a device from taking it.
    fn is_bound(&self, address: io::Result<SocketAddrUnix>) -> bool {
        address.is_ok_and(|address| net::connect(&self.socket, &address) != Err(Errno::CONNREFUSED))
    }
}

impl Claim {
    fn bind(address: &SocketAddrUnix) -> io::Result<Option<Self>> {
        let Some(socket) = bind(SocketType::DGRAM, address)? else { return Ok(None) };
        net::shutdown(&socket, net::Shutdown::Read)?;
        Ok(Some(Self(Holder::Kernel { _socket: socket })))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        match &self.0 {
            Holder::Kernel { .. } => {}
            // It fails only if the kernel has no memory, and the number is then free once we end.
            Holder::Byte(file, offset) => {
                _ = file.own().map(|file| sys::lock_byte(file.as_fd(), *offset, false));
            }
            Holder::Process(names, name) => _ = names.lock().remove(name),
        }
    }
}

fn number_name(number: u32) -> String {
    format!("number/{number:x}")
}

fn slot_address(interface: u32, number: u8) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("rfx/{interface}/slot/{number}").as_bytes())?)
}

fn name_address(interface: u32, name: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("rfx/{interface}/name/{name}").as_bytes())?)
}

fn socket(kind: SocketType) -> io::Result<Private<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(Private::open(|| net::socket_with(AddressFamily::UNIX, kind, flags, None))?)
}

/// Each type of socket has addresses of its own.
fn bind(kind: SocketType, address: &SocketAddrUnix) -> io::Result<Option<Private<OwnedFd>>> {
    let socket = socket(kind)?;
    match net::bind(&socket, address) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::ADDRINUSE) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// After an error the answer is yes, so that a device does not reject a request that another would accept.
fn any_is_bound(addresses: impl IntoIterator<Item = SocketAddrUnix>) -> bool {
    let Ok(reader) = NameReader::new(NO_INTERFACE) else { return true };
    addresses.into_iter().any(|address| reader.is_bound(Ok(address)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_divide_the_qp_numbers_between_them() {
        let mut next = 2;
        for number in 0..Slot::COUNT {
            let qpns = Slot { number, ..Slot::alone() }.qpns();
            assert_eq!(*qpns.start(), next);
            assert_eq!([*qpns.start(), qpns.end() | 0xff00_0000].map(Slot::of), [number; 2]);
            next = qpns.end() + 1;
        }
        assert_eq!(next, 0xff_ffff);
    }

    #[test]
    fn a_slot_alone_has_names_of_its_own() {
        let (slot, other) = (Slot::alone(), Slot::alone());
        let claim = slot.claim("port").unwrap().unwrap();
        assert!(slot.is_claimed("port") && !other.is_claimed("port"));
        assert!(slot.claim("port").unwrap().is_none());
        drop(claim);
        assert!(!slot.is_claimed("port") && slot.is_lowest_live());
    }
}
