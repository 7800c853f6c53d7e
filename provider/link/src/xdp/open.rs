//! Takes an interface: attaches the steering program, then binds a socket to every RX queue.

use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use rfx_xdp_prog::{Attachment, Mode, PROGRAM_NAME, Program, ProgramSlot, SocketMap};
use rustix::net::xdp::SocketAddrXdpFlags as BindFlags;

use super::XdpLink;
use super::offloads::Offloads;
use super::plan::{CHUNK_DATA, Plan};
use super::rx::Receiver;
use super::socket::NewSocket;
use super::tx::Transmitter;
use crate::descriptors::briefly;
use crate::netlink::Device;
use crate::sys::Queues;
use crate::{Error, Forecast, Interface, Nic, Obstacle, Private, sys};

/// How long to wait for the program of an rfx process that is exiting to leave the interface.
const PROGRAM_PATIENCE: Duration = Duration::from_millis(200);
/// How long to wait for a closed socket's locked memory, which the kernel frees in the background.
const MEMORY_PATIENCE: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(2);

impl XdpLink {
    /// Diverts the RoCEv2 frames for `qpns` at `interface`'s GIDs to a new link. It waits as long
    /// as `patience` for each queue, since the kernel frees a closed socket's in the background.
    ///
    /// Needs `CAP_NET_RAW`, `CAP_NET_ADMIN` and `CAP_BPF`. A missing carrier is no error, since
    /// attaching and detaching make many NICs lose theirs for a moment.
    pub fn open(
        interface: &Interface,
        qpns: RangeInclusive<u32>,
        patience: Duration,
    ) -> Result<Self, Error> {
        Self::open_in(None, interface, qpns, patience)
    }

    pub(crate) fn check_permission(interface: &Interface) -> Result<(), Error> {
        let device = interface.device()?;
        briefly(|| SocketMap::new(1).map(drop))
            .map_err(explain(&device, "create the map of AF_XDP sockets"))
    }

    /// As [`Self::open`], in `mode` or else in the best that the driver has.
    pub(crate) fn open_in(
        mode: Option<Mode>,
        interface: &Interface,
        qpns: RangeInclusive<u32>,
        patience: Duration,
    ) -> Result<Self, Error> {
        let device = interface.device()?;
        let filter = interface.filter(qpns.clone());
        let sockets = Private::open_holder(|| SocketMap::new(device.max_rx_queues.max(1)))
            .map_err(explain(&device, "create the map of AF_XDP sockets"))?;
        let failed = || explain(&device, "load the XDP program");
        let slot = Private::open_holder(ProgramSlot::new).map_err(failed())?;
        let steering =
            Private::open_holder(|| Program::load(&filter, &sockets)).map_err(failed())?;
        slot.set(&steering).map_err(failed())?;
        let program = Private::open_holder(|| Program::entry(&slot)).map_err(failed())?;

        let nic = Nic::of(&device);
        let offloads = Offloads::remember(&nic, device.index);
        let is_barred = |it: Forecast| it.obstacle == Some(Obstacle::VirtualFunction);
        let mode =
            mode.or(nic.forecast(device.mtu).is_some_and(is_barred).then_some(Mode::Generic));
        let attachment = attach(&program, mode, interface, &device)?;

        // Multi-buffer frames are asked for only when needed: many drivers have zero-copy for single buffers alone.
        let max_frame =
            if program.is_multi_buffer() { Plan::frame_room(device.mtu) } else { CHUNK_DATA };
        let multi_buffer = max_frame > CHUNK_DATA;

        // Counted after attaching, which makes some drivers change their queues.
        let counted = Queues::of(&device.name);
        let queues = counted.unwrap_or(Queues::guess(device.max_rx_queues));
        // A generic program cannot feed zero-copy.
        let nic_ring = nic.zero_copy_ring(device.mtu).filter(|_| attachment.mode() == Mode::Native);
        let plan = Plan::new(queues, max_frame, nic_ring, sys::locked_memory_limit());
        let (plan, unbound) = allocate(plan, multi_buffer, &device)?;

        // There is no `XDP_USE_NEED_WAKEUP`. With it, Intel's drivers stop the whole queue when the RX ring is
        // full, and the host hears nothing more. Without, they drop that frame.
        let mut flags = BindFlags::empty();
        flags.set(BindFlags::XDP_USE_SG, multi_buffer);
        flags.set(BindFlags::XDP_COPY, plan.spare_chunks == 0);

        let (mut receivers, mut transmitters) = (Vec::new(), Vec::new());
        for (queue, socket) in (0..).zip(unbound) {
            match bind(&socket, device.index, queue, &mut flags, patience) {
                Ok(()) => {}
                // A driver that does not count its queues may use fewer than it allocated.
                Err(error) if is(&error, libc::EINVAL) && queue > 0 && counted.is_none() => break,
                Err(error) if is(&error, libc::EBUSY) => {
                    return Err(Error::QueueBusy { interface: device.name, queue });
                }
                Err(error) => return Err(explain(&device, "bind an AF_XDP socket")(error)),
            }
            let (rx, tx) = socket.split().map_err(explain(&device, "query an AF_XDP socket"))?;
            let receiver = Receiver::new(rx);
            sockets
                .insert(queue, receiver.as_fd())
                .map_err(explain(&device, "steer a queue to its AF_XDP socket"))?;
            receivers.push(Arc::new(receiver));
            if tx.chunks > 0 {
                let limit =
                    if flags.contains(BindFlags::XDP_USE_SG) { max_frame } else { CHUNK_DATA };
                transmitters.push(Arc::new(Transmitter::new(tx, plan.buffer_chunks, limit)));
            }
        }
        let (mtu, guaranteed_chunks) = (device.mtu, receivers[0].guaranteed_chunks());
        Ok(Self {
            attachment,
            _offloads: offloads,
            slot,
            sockets,
            qpns,
            receivers,
            transmitters,
            mtu,
            guaranteed_chunks,
            claim: None,
        })
    }
}

fn attach(
    program: &Program,
    mode: Option<Mode>,
    interface: &Interface,
    device: &Device,
) -> Result<Private<Attachment>, Error> {
    // Waiting helps only if the program is that of an rfx process that is exiting.
    let name = device.xdp_program.and_then(program_name);
    let foreign = name.is_some_and(|name| name != PROGRAM_NAME);
    let patience = if foreign { Duration::ZERO } else { PROGRAM_PATIENCE };
    let attach = || {
        Private::open_holder(|| match mode {
            Some(mode) => program.attach_in(mode, device.index),
            None => program.attach(device.index),
        })
    };
    retry(libc::EBUSY, patience, attach).map_err(|error| {
        match error.raw_os_error() {
            Some(libc::EBUSY) => occupied_error(interface),
            // Generic mode suits any interface, so the kernel did not understand the request.
            Some(libc::EINVAL) if !program.is_multi_buffer() => Error::KernelTooOld,
            _ => explain(device, "attach the XDP program")(error),
        }
    })
}

fn program_name(id: u32) -> Option<String> {
    briefly(|| rfx_xdp_prog::program_name(id)).ok()
}

/// Says whose program is on the interface.
fn occupied_error(interface: &Interface) -> Error {
    let id = interface.device().ok().and_then(|device| device.xdp_program);
    let interface = interface.name.clone();
    match id.and_then(program_name) {
        Some(name) if name == PROGRAM_NAME => Error::AnotherRfx { interface },
        program => Error::AnotherProgram { interface, program },
    }
}

/// Makes every queue's socket, with less memory than planned if the user's other processes hold it.
fn allocate(
    mut plan: Plan,
    multi_buffer: bool,
    device: &Device,
) -> Result<(Plan, Vec<NewSocket>), Error> {
    loop {
        let sockets = (0..plan.queues).map(|queue| {
            retry(libc::ENOBUFS, MEMORY_PATIENCE, || NewSocket::new(&plan, queue, multi_buffer))
        });
        match sockets.collect() {
            Err(error) if is(&error, libc::ENOBUFS) => {
                plan = plan.shrunk().ok_or_else(|| Error::LockedMemory {
                    interface: device.name.clone(),
                    needed: plan.bytes(),
                })?;
            }
            result => {
                return Ok((plan, result.map_err(explain(device, "create an AF_XDP socket"))?));
            }
        }
    }
}

/// Takes multi-buffer out of `flags` if the kernel does not know it.
fn bind(
    socket: &NewSocket,
    interface: u32,
    queue: u32,
    flags: &mut BindFlags,
    patience: Duration,
) -> io::Result<()> {
    let bind = |flags| retry(libc::EBUSY, patience, || socket.bind(interface, queue, flags));
    match bind(*flags) {
        Err(error)
            if is(&error, libc::EINVAL) && queue == 0 && flags.contains(BindFlags::XDP_USE_SG) =>
        {
            flags.remove(BindFlags::XDP_USE_SG);
            bind(*flags)
        }
        result => result,
    }
}

/// Repeats `attempt` while it fails with `errno`, for as long as `patience`.
fn retry<T>(errno: i32, patience: Duration, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt() {
            Err(error) if is(&error, errno) && Instant::now() < deadline => {
                thread::sleep(RETRY_PAUSE);
            }
            result => return result,
        }
    }
}

fn is(error: &io::Error, errno: i32) -> bool {
    error.raw_os_error() == Some(errno)
}

/// For `map_err`: recognises the failures that any step can meet.
fn explain(device: &Device, action: &'static str) -> impl FnOnce(io::Error) -> Error {
    let interface = device.name.clone();
    move |cause| match cause.raw_os_error() {
        Some(libc::EPERM) => Error::NotPermitted { interface },
        Some(libc::ENETDOWN) => Error::Down { interface },
        Some(libc::ENOSYS | libc::EAFNOSUPPORT) => Error::KernelTooOld,
        _ => Error::System { action, cause },
    }
}
