//! The `bpf` system call. Every descriptor that it returns is close-on-exec.
//!
//! Each command's struct is the leading part of its member of `union bpf_attr`, without padding;
//! the kernel takes the rest as zero.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use crate::asm::Insn;

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const PROG_TEST_RUN: u32 = 10;
const PROG_GET_FD_BY_ID: u32 = 13;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const LINK_CREATE: u32 = 28;

const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;

/// The name of a kernel object, padded with NULs.
pub type Name = [u8; 16];

/// # Safety
///
/// `attr` must be laid out for `command`, and the addresses in it valid for what that does.
unsafe fn bpf<T>(command: u32, attr: &mut T) -> io::Result<RawFd> {
    // SAFETY: `attr` is writable for the size given, and the caller vouches for its contents.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as RawFd) }
}

/// # Safety
///
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn open<T>(command: u32, mut attr: T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for `attr`, and nothing else owns a new descriptor.
    unsafe { bpf(command, &mut attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// What the descriptors in a map stand for.
#[derive(Clone, Copy)]
pub enum MapKind {
    Programs = 3,
    Sockets = 17,
}

pub fn create_map(kind: MapKind, max_entries: u32) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attr {
        kind: u32,
        key_size: u32,
        value_size: u32,
        max_entries: u32,
        /// Valgrind checks these later fields whatever size the call gives.
        unused: [u32; 8],
    }
    let unused = [0; _];
    // SAFETY: the layout is this command's, and holds no address.
    unsafe {
        open(
            MAP_CREATE,
            Attr { kind: kind as u32, key_size: 4, value_size: 4, max_entries, unused },
        )
    }
}

/// `map` must come from [`create_map`], or the kernel reads keys of another size.
pub fn insert(map: BorrowedFd<'_>, index: u32, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    #[repr(C)]
    struct Attr {
        map: RawFd,
        reserved: u32,
        key: u64,
        value: u64,
    }
    let descriptor = descriptor.as_raw_fd();
    let mut attr = Attr {
        map: map.as_raw_fd(),
        reserved: 0,
        key: &raw const index as u64,
        value: &raw const descriptor as u64,
    };
    // SAFETY: the kernel only reads the key and the value, which outlive the call.
    unsafe { bpf(MAP_UPDATE_ELEM, &mut attr) }.map(drop)
}

pub fn load_program(name: Name, code: &[Insn], flags: u32) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attr {
        kind: u32,
        code_len: u32,
        code: u64,
        license: u64,
        log: [u32; 4],
        kernel_version: u32,
        flags: u32,
        name: Name,
    }
    let attr = Attr {
        kind: PROG_TYPE_XDP,
        code_len: code.len() as u32,
        code: code.as_ptr() as u64,
        license: c"MIT OR Apache-2.0".as_ptr() as u64,
        log: [0; 4],
        kernel_version: 0,
        flags,
        name,
    };
    // SAFETY: the kernel only reads the code and the licence, which outlive the call.
    unsafe { open(PROG_LOAD, attr) }
}

pub fn create_link(program: BorrowedFd<'_>, interface: u32, flags: u32) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attr {
        program: RawFd,
        interface: u32,
        kind: u32,
        flags: u32,
    }
    let attr = Attr { program: program.as_raw_fd(), interface, kind: ATTACH_TYPE_XDP, flags };
    // SAFETY: the layout is this command's, and holds no address.
    unsafe { open(LINK_CREATE, attr) }
}

/// Runs `program` once on `frame` and returns its verdict. `first_buffer` is how much of the frame is to
/// lie there.
pub fn test_run(
    program: BorrowedFd<'_>,
    frame: &[u8],
    first_buffer: Option<u32>,
) -> io::Result<u32> {
    #[derive(Default)]
    #[repr(C)]
    struct Attr {
        program: RawFd,
        verdict: u32,
        len_in: u32,
        len_out: u32,
        data_in: u64,
        data_out: u64,
        repeat: u32,
        duration: u32,
        context_len_in: u32,
        context_len_out: u32,
        context_in: u64,
    }
    let mut attr = Attr {
        program: program.as_raw_fd(),
        len_in: frame.len() as u32,
        data_in: frame.as_ptr() as u64,
        ..Attr::default()
    };
    let context = first_buffer.map(|data_end| [0, data_end, 0, 0, 0, 0]);
    if let Some(context) = &context {
        (attr.context_len_in, attr.context_in) =
            (size_of_val(context) as u32, context.as_ptr() as u64);
    }
    // SAFETY: the kernel reads `frame` and `context`, and writes only to fields that `attr` includes.
    unsafe { bpf(PROG_TEST_RUN, &mut attr) }?;
    Ok(attr.verdict)
}

pub fn program_name(id: u32) -> io::Result<Name> {
    /// The start of `struct bpf_prog_info`.
    #[derive(Default)]
    #[repr(C)]
    struct Info {
        before_name: [u64; 8],
        name: Name,
    }
    #[repr(C)]
    struct Attr {
        program: RawFd,
        info_len: u32,
        info: u64,
    }
    // SAFETY: this command needs only the id.
    let program = unsafe { open(PROG_GET_FD_BY_ID, id) }?;
    let mut info = Info::default();
    let mut attr = Attr {
        program: program.as_raw_fd(),
        info_len: size_of::<Info>() as u32,
        info: &raw mut info as u64,
    };
    // SAFETY: `info` is writable for the length given; being zeroed, it names no further buffers.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr) }?;
    Ok(info.name)
}
