//! Which devices an ID belongs on, where there are several, or the kernel has some too.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use rfx_rnic::Port;

use super::kernel::Kernel;
use crate::{attach, device};

/// The devices that binding `at` concerns: all of them for a wildcard.
pub fn to_bind(at: SocketAddr) -> Vec<usize> {
    if at.ip().is_unspecified() {
        return (0..device::count()).collect();
    }
    vec![among_several(|| owner(at))]
}

/// The device that leads from `source` to `peer`.
pub fn to_reach(source: Option<SocketAddr>, peer: SocketAddr) -> usize {
    among_several(|| {
        source.and_then(owner).or_else(|| owner(peer)).or_else(|| owner(source_for(peer)?))
    })
}

/// Whether `at` is the address of one of the kernel's devices, and of none of ours.
pub fn is_kernels(kernel: &mut Kernel, at: SocketAddr) -> bool {
    let ip = at.ip().to_canonical();
    let is_specific = !ip.is_unspecified() && !ip.is_loopback();
    attach::has_kernel_devices() && is_specific && owner(at).is_none() && kernel.has(at)
}

/// Whether one of the kernel's devices leads from `source` to `peer`.
pub fn kernel_reaches(kernel: &mut Kernel, source: Option<SocketAddr>, peer: SocketAddr) -> bool {
    let source = source.filter(|at| !at.ip().is_unspecified());
    attach::has_kernel_devices()
        && source.or_else(|| source_for(peer)).is_some_and(|at| is_kernels(kernel, at))
}

/// Without a better choice it is the first device, which then says what is wrong.
fn among_several(choose: impl FnOnce() -> Option<usize>) -> usize {
    (device::count() > 1).then(choose).flatten().unwrap_or(0)
}

/// The device that has the address or, for a link-local one, the interface that it names.
fn owner(at: SocketAddr) -> Option<usize> {
    let has = |port: Port| match at {
        SocketAddr::V6(at) if at.scope_id() != 0 => port.index == at.scope_id(),
        _ => port.gids.iter().any(|gid| gid.to_canonical() == at.ip().to_canonical()),
    };
    let mut numbers = (0..device::count()).filter(|_| !at.ip().is_unspecified());
    numbers.find(|&number| device::port(number).is_ok_and(has))
}

/// The address that the kernel would send from. Nothing is sent.
fn source_for(mut peer: SocketAddr) -> Option<SocketAddr> {
    const DISCARD_PORT: u16 = 9;
    let ip = peer.ip().to_canonical();
    let any: IpAddr =
        if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = rfx_link::Private::open(|| UdpSocket::bind((any, 0))).ok()?;
    peer.set_ip(ip);
    peer.set_port(DISCARD_PORT);
    socket.connect(peer).ok()?;
    socket.local_addr().ok()
}
