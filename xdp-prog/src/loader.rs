//! Loads the steering program and attaches it to an interface.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::Filter;
use crate::asm::{Insn, TooLong};
use crate::steer::{self, Headers};
use crate::sys::{self, MapKind};

/// What `ip link` and `bpftool` call the steering program.
pub const PROGRAM_NAME: &str = "rfx_steer";

const BPF_F_XDP_HAS_FRAGS: u32 = 1 << 5;
const XDP_FLAGS_SKB_MODE: u32 = 1 << 1;
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;
const XDP_REDIRECT: u32 = 4;

/// The AF_XDP socket of each RX queue. A socket leaves the map when it is closed.
#[derive(Debug)]
pub struct SocketMap(OwnedFd);

impl SocketMap {
    /// Makes an empty map for the queues below `queues`.
    pub fn new(queues: u32) -> io::Result<Self> {
        sys::create_map(MapKind::Sockets, queues).map(Self)
    }

    /// Sends the frames of `queue` to `socket`, which must be bound to that queue.
    pub fn insert(&self, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
        sys::insert(self.0.as_fd(), queue, socket)
    }
}

impl AsMut<OwnedFd> for SocketMap {
    fn as_mut(&mut self) -> &mut OwnedFd {
        &mut self.0
    }
}

/// Holds the program to which an [entry](Program::entry) hands its frames. Changing that tells the driver
/// nothing, while a new attach makes some reset their link.
#[derive(Debug)]
pub struct ProgramSlot(OwnedFd);

impl ProgramSlot {
    pub fn new() -> io::Result<Self> {
        sys::create_map(MapKind::Programs, 1).map(Self)
    }

    /// No frame falls between `program` and the one before.
    pub fn set(&self, program: &Program) -> io::Result<()> {
        sys::insert(self.0.as_fd(), 0, program.fd.as_fd())
    }
}

impl AsMut<OwnedFd> for ProgramSlot {
    fn as_mut(&mut self) -> &mut OwnedFd {
        &mut self.0
    }
}

/// The steering program, accepted by the kernel's verifier.
#[derive(Debug)]
pub struct Program {
    fd: OwnedFd,
    multi_buffer: bool,
}

impl Program {
    /// Loads a program that redirects what matches `filter` to `sockets`.
    ///
    /// Needs `CAP_BPF` and `CAP_NET_ADMIN`.
    pub fn load(filter: &Filter, sockets: &SocketMap) -> io::Result<Self> {
        Self::load_assembled(|headers| steer::assemble(filter, sockets.0.as_fd(), headers))
    }

    /// Loads a program that does what the one in `slot` does.
    pub fn entry(slot: &ProgramSlot) -> io::Result<Self> {
        Self::load_assembled(|_| steer::assemble_entry(slot.0.as_fd()))
    }

    fn load_assembled(
        assemble: impl Fn(Headers) -> Result<Vec<Insn>, TooLong>,
    ) -> io::Result<Self> {
        let mut name = sys::Name::default();
        name[..PROGRAM_NAME.len()].copy_from_slice(PROGRAM_NAME.as_bytes());
        let load = |headers, flags| {
            let code = assemble(headers).map_err(|_| io::Error::from_raw_os_error(libc::E2BIG))?;
            sys::load_program(name, &code, flags)
        };
        match load(Headers::Copied, BPF_F_XDP_HAS_FRAGS) {
            Ok(fd) => Ok(Self { fd, multi_buffer: true }),
            // The flag came with Linux 5.18.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                Ok(Self { fd: load(Headers::InPlace, 0)?, multi_buffer: false })
            }
            Err(error) => Err(error),
        }
    }

    /// Whether the program is given frames that span several buffers.
    pub fn is_multi_buffer(&self) -> bool {
        self.multi_buffer
    }

    /// Attaches to the interface with this index, natively if its driver agrees.
    ///
    /// Fails with `EBUSY` if the interface has a program already, in either mode.
    pub fn attach(&self, interface: u32) -> io::Result<Attachment> {
        // Drivers refuse with many codes: for their MTU, queue count or offloads.
        self.attach_in(Mode::Native, interface).or_else(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => Err(error),
            _ => self.attach_in(Mode::Generic, interface),
        })
    }

    /// Like [`attach`](Self::attach), in one mode only.
    pub fn attach_in(&self, mode: Mode, interface: u32) -> io::Result<Attachment> {
        let flags = match mode {
            Mode::Native => XDP_FLAGS_DRV_MODE,
            Mode::Generic => XDP_FLAGS_SKB_MODE,
        };
        match sys::create_link(self.fd.as_fd(), interface, flags) {
            Ok(link) => Ok(Attachment { link, mode }),
            // The kernel's word for a program in the other mode.
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => {
                Err(io::Error::from_raw_os_error(libc::EBUSY))
            }
            Err(error) => Err(error),
        }
    }

    /// Asks the kernel whether the program would redirect `frame` on queue 0. Nothing is delivered.
    pub fn redirects(&self, frame: &[u8]) -> io::Result<bool> {
        Ok(sys::test_run(self.fd.as_fd(), frame, None)? == XDP_REDIRECT)
    }

    /// The same for a frame of which only `first_buffer` bytes lie in the first buffer. Needs Linux 6.18.
    pub fn redirects_in_parts(&self, frame: &[u8], first_buffer: u32) -> io::Result<bool> {
        Ok(sys::test_run(self.fd.as_fd(), frame, Some(first_buffer))? == XDP_REDIRECT)
    }
}

impl AsMut<OwnedFd> for Program {
    fn as_mut(&mut self) -> &mut OwnedFd {
        &mut self.fd
    }
}

/// Where an attached program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// In the driver, which zero-copy needs.
    Native,
    /// In the network stack, on any interface.
    Generic,
}

/// Keeps a program on an interface. The kernel detaches it on drop, and however the process ends.
#[derive(Debug)]
#[must_use = "dropping it detaches the program"]
pub struct Attachment {
    link: OwnedFd,
    mode: Mode,
}

impl Attachment {
    pub fn mode(&self) -> Mode {
        self.mode
    }
}

impl AsMut<OwnedFd> for Attachment {
    fn as_mut(&mut self) -> &mut OwnedFd {
        &mut self.link
    }
}

/// The name of the loaded program with this id. Needs `CAP_SYS_ADMIN`.
pub fn program_name(id: u32) -> io::Result<String> {
    let name = sys::program_name(id)?;
    Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned())
}
