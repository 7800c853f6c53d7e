//! What can go wrong, each in one line that names the cause and the remedy.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use crate::Slot;

/// Names come from outside, so they are printed quoted and escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("there is no interface {name:?}; choose one of these: {}", list(.existing))]
    NoSuchInterface { name: String, existing: Vec<String> },

    #[error(
        "there is no default route to pick an interface by; name one of these with --iface or \
         RFX_IFACE: {}",
        list(.existing)
    )]
    NoDefaultRoute { existing: Vec<String> },

    #[error("{interface:?} is not Ethernet; use `--link auto` or `--link udp`")]
    NotEthernet { interface: String },

    #[error(
        "UDP port 4791 on {interface:?} is held by rxe, another program, or another user's \
         rfx process, with which it cannot be shared; stop that (`ss -uap sport 4791` and `rdma link` show it), or run with \
         CAP_NET_RAW and `--link auto`"
    )]
    PortTaken { interface: String },

    #[error("{interface:?} is a member of the bond {bond:?}; choose the bond itself")]
    BondMember { interface: String, bond: String },

    #[error(
        "AF_XDP cannot receive from a bond, which carries {interface:?}; use `--link auto` or \
         `--link packet`"
    )]
    Bond { interface: String },

    #[error(
        "native XDP may reset {interface:?}, and generic XDP would {harm}; `--link xdp` takes \
         AF_XDP all the same"
    )]
    Harmful { interface: String, harm: String },

    #[error("interface {interface:?} is down; bring it up with `ip link set {interface:?} up`")]
    Down { interface: String },

    #[error(
        "not permitted to use AF_XDP on {interface:?}; run as root outside any user namespace, or \
         with CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF"
    )]
    NotPermitted { interface: String },

    #[error(
        "not permitted to send raw frames on {interface:?}; run as root or with CAP_NET_RAW, which \
         is all that the packet link needs, or use `--link auto`"
    )]
    NoRawFrames { interface: String },

    #[error(
        "{interface:?} already has {} rfx devices open, which is the limit; close one, or choose \
         another interface",
        Slot::COUNT
    )]
    NoSlot { interface: String },

    #[error(
        "this kernel lacks AF_XDP or XDP links; use Linux 5.9 or later with CONFIG_XDP_SOCKETS"
    )]
    KernelTooOld,

    #[error(
        "another rfx process is using AF_XDP on {interface:?}; wait for it to exit, or share the \
         interface with `--link auto`"
    )]
    AnotherRfx { interface: String },

    /// Reading a program's name takes more privilege than attaching one, so it may be unknown.
    #[error(
        "{interface:?} already has {}; stop its owner, detach it with `ip link set {interface:?} \
         xdp off` (or `xdpgeneric off`), or choose another interface",
        describe_program(.program.as_deref())
    )]
    AnotherProgram { interface: String, program: Option<String> },

    #[error(
        "another AF_XDP socket holds queue {queue} of {interface:?}; stop its owner (`ss --xdp -p` \
         shows it), or choose another interface"
    )]
    QueueBusy { interface: String, queue: u32 },

    #[error(
        "the locked-memory limit leaves no room for the {} KiB that AF_XDP needs on \
         {interface:?}; raise it with `ulimit -l`, or grant CAP_IPC_LOCK",
        .needed / 1024
    )]
    LockedMemory { interface: String, needed: usize },

    #[error(
        "there is no route from {from} to {destination} through {interface:?}; add one with `ip \
         route add`, or choose another interface or GID index"
    )]
    NoRoute { interface: String, from: IpAddr, destination: IpAddr },

    #[error(
        "neighbour {neighbour} does not answer on {interface:?}; check its address, and that it is \
         up and on this network"
    )]
    NoAnswer { interface: String, neighbour: IpAddr },

    #[error("cannot capture to {path:?}: {cause}; name another file with --capture or RFX_CAPTURE")]
    Capture { path: PathBuf, cause: io::Error },

    /// A system call failed for none of the reasons above.
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
}

impl Error {
    /// Its line without the remedy.
    pub fn cause(&self) -> String {
        let line = self.to_string();
        line.split_once("; ").map_or(&*line, |(cause, _)| cause).into()
    }

    /// The closest `errno`, for callers in C.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NoSuchInterface { .. } | Self::NoDefaultRoute { .. } => libc::ENODEV,
            Self::NotEthernet { .. } | Self::BondMember { .. } => libc::EINVAL,
            Self::PortTaken { .. } => libc::EADDRINUSE,
            Self::Down { .. } => libc::ENETDOWN,
            Self::NotPermitted { .. } | Self::NoRawFrames { .. } => libc::EPERM,
            Self::KernelTooOld | Self::Bond { .. } | Self::Harmful { .. } => libc::EOPNOTSUPP,
            Self::NoSlot { .. }
            | Self::AnotherRfx { .. }
            | Self::AnotherProgram { .. }
            | Self::QueueBusy { .. } => libc::EBUSY,
            Self::LockedMemory { .. } => libc::ENOMEM,
            Self::NoRoute { .. } => libc::ENETUNREACH,
            Self::NoAnswer { .. } => libc::EHOSTUNREACH,
            Self::Capture { cause, .. } => cause.raw_os_error().unwrap_or(libc::EINVAL),
            Self::System { cause, .. } => cause.raw_os_error().unwrap_or(libc::EIO),
        }
    }

    /// For `map_err`: `action` completes "cannot".
    pub(crate) fn system(action: &'static str) -> impl Fn(io::Error) -> Self + Copy {
        move |cause| Self::System { action, cause }
    }
}

fn list(names: &[String]) -> String {
    // A container host has hundreds of interfaces, too many for one line.
    const SHOWN: usize = 16;
    let mut shown: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    match names.len() {
        0 => shown.push("(there is none here)".into()),
        1..=SHOWN => {}
        all => shown.push(format!("and {} more", all - SHOWN)),
    }
    shown.join(", ")
}

fn describe_program(name: Option<&str>) -> String {
    match name {
        Some(name) => format!("another XDP program, {name:?}"),
        None => "another XDP program, perhaps that of another rfx process".into(),
    }
}
