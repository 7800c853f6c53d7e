//! The real `/dev/infiniband/rdma_cm`, and the commands that we write to it ourselves.

use std::ffi::c_void;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use rfx_link::{EventFd, Private};
use rfx_rnic::cm::{PortSpace, Service};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, open};

use crate::abi::rdma_cm::*;
use crate::boundary::{Errno, Result, ensure};
use crate::cm::context::Setting;
use crate::cm::convert;
use crate::cm::message::Message;

pub struct Node(Arc<Descriptors>);

/// What a thread can wait on without keeping the node alive.
pub struct Descriptors {
    node: Private<OwnedFd>,
    dropped: EventFd,
}

impl Descriptors {
    /// Returns when there is an event, or the node has been dropped.
    pub fn await_event(&self) {
        let mut both =
            [PollFd::new(&self.node, PollFlags::IN), PollFd::new(&self.dropped, PollFlags::IN)];
        let _ = poll(&mut both, None);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.0.dropped.signal();
    }
}

/// The name under which the kernel reports the events of one of our handles. It takes 0 for none.
pub fn uid_of(handle: u32) -> u64 {
    u64::from(handle) + 1
}

pub fn handle_of(uid: u64) -> u32 {
    uid.wrapping_sub(1) as u32
}

fn address_of<T>(place: &mut T) -> u64 {
    ptr::from_mut(place).expose_provenance() as u64
}

impl Node {
    /// By a system call of our own, since the C library's leads to our stand-in.
    pub fn open() -> Result<Arc<Self>> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let fd = Private::open(|| open(c"/dev/infiniband/rdma_cm", flags, Mode::empty()));
        let (node, dropped) = (fd.map_err(std::io::Error::from)?, EventFd::new()?);
        Ok(Arc::new(Self(Arc::new(Descriptors { node, dropped }))))
    }

    pub fn create_id(
        self: &Arc<Self>,
        handle: u32,
        (space, transport): (PortSpace, Service),
    ) -> Result<KernelId> {
        let blank = rdma_ucm_create_id {
            uid: uid_of(handle),
            ps: space as u16,
            qp_type: convert::qp_type(transport),
            ..Default::default()
        };
        let id = self
            .ask(RDMA_USER_CM_CMD_CREATE_ID, |response| rdma_ucm_create_id { response, ..blank });
        Ok(self.adopt(id?))
    }

    /// Takes charge of an ID that the kernel has made.
    pub fn adopt(self: &Arc<Self>, id: u32) -> KernelId {
        KernelId { node: self.clone(), id }
    }

    pub fn descriptors(&self) -> Arc<Descriptors> {
        self.0.clone()
    }

    pub fn take_event(&self) -> Result<rdma_ucm_event_resp> {
        self.ask(RDMA_USER_CM_CMD_GET_EVENT, |response| rdma_ucm_get_event { response })
    }

    /// Runs a command that has a response. `body` is told where that goes, and adds no other pointer.
    fn ask<T, Response: Default>(&self, cmd: u32, body: impl FnOnce(u64) -> T) -> Result<Response> {
        let mut response = Response::default();
        let body = body(address_of(&mut response));
        // SAFETY: the kernel writes no more than the response, which is made of integers.
        unsafe { self.run(cmd, body, size_of::<Response>()) }?;
        Ok(response)
    }

    /// # Safety
    ///
    /// The pointers in `body` are good, and one for a response has room for `out` bytes.
    unsafe fn run<T>(&self, cmd: u32, body: T, out: usize) -> Result<()> {
        #[repr(C)]
        struct Command<T>(rdma_ucm_cmd_hdr, T);

        let header = rdma_ucm_cmd_hdr { cmd, _in: size_of::<T>() as u16, out: out as u16 };
        let command = Command(header, body);
        // SAFETY: the caller's promise.
        unsafe { self.write((&raw const command).cast(), size_of_val(&command)) }
    }

    /// # Safety
    ///
    /// `len` bytes are readable, and are a command whose pointers are good.
    unsafe fn write(&self, command: *const c_void, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let written = unsafe { libc::write(self.0.node.as_raw_fd(), command, len) };
        ensure(written >= 0, Errno::last())
    }
}

/// Dropping it rejects or disconnects.
pub struct KernelId {
    node: Arc<Node>,
    id: u32,
}

impl KernelId {
    /// Passes on the program's command, with this ID at `id_offset` of its body. `accepted_as` is
    /// the handle that gets the ID's events from now on, for the command that starts with that.
    pub fn pass(&self, message: Message, id_offset: usize, accepted_as: Option<u32>) -> Result<()> {
        let mut bytes = message.to_vec();
        let mut put = |offset: usize, value: &[u8]| {
            let place = bytes.get_mut(size_of::<rdma_ucm_cmd_hdr>() + offset..);
            let place = place.and_then(|rest| rest.get_mut(..value.len()));
            place.map(|place| place.copy_from_slice(value)).ok_or(Errno(libc::EINVAL))
        };
        put(id_offset, &self.id.to_ne_bytes())?;
        accepted_as.map_or(Ok(()), |handle| put(0, &uid_of(handle).to_ne_bytes()))?;
        // SAFETY: the pointers are still the program's, which a `Message` vouches for.
        unsafe { self.node.write(bytes.as_ptr().cast(), bytes.len()) }
    }

    pub fn bind(&self, at: SocketAddr) -> Result<()> {
        let body = rdma_ucm_bind_ip { response: 0, addr: convert::to_sockaddr(at), id: self.id };
        // SAFETY: it has no response.
        unsafe { self.node.run(RDMA_USER_CM_CMD_BIND_IP, body, 0) }
    }

    pub fn set(&self, setting: Setting) -> Result<()> {
        let flag = |on: bool| i32::from(on).to_ne_bytes().to_vec();
        let (optname, value) = match setting {
            Setting::TrafficClass(class) => (RDMA_OPTION_ID_TOS, vec![class]),
            Setting::ReuseAddress(on) => (RDMA_OPTION_ID_REUSEADDR, flag(on)),
            Setting::V6Only(on) => (RDMA_OPTION_ID_AFONLY, flag(on)),
            Setting::AckTimeout(code) => (RDMA_OPTION_ID_ACK_TIMEOUT, vec![code]),
        };
        let (optval, optlen) = (value.as_ptr().expose_provenance() as u64, value.len() as u32);
        let body =
            rdma_ucm_set_option { optval, id: self.id, level: RDMA_OPTION_ID, optname, optlen };
        // SAFETY: the value outlives the call, and there is no response.
        unsafe { self.node.run(RDMA_USER_CM_CMD_SET_OPTION, body, 0) }
    }

    /// Joins a group whose events are for `handle`, and returns the kernel's number for it.
    pub fn join(&self, addr: libc::sockaddr_in6, handle: u32) -> Result<u32> {
        let (uid, id) = (uid_of(handle), self.id);
        let body = |response| rdma_ucm_join_ip_mcast { response, uid, addr, id };
        self.node.ask(RDMA_USER_CM_CMD_JOIN_IP_MCAST, body)
    }

    pub fn leave(&self, group: u32) -> Result<()> {
        self.end(RDMA_USER_CM_CMD_LEAVE_MCAST, group)
    }

    fn end(&self, cmd: u32, id: u32) -> Result<()> {
        let body = |response| rdma_ucm_destroy_id { response, id, reserved: 0 };
        self.node.ask(cmd, body).map(|_reported: u32| ())
    }
}

impl Drop for KernelId {
    fn drop(&mut self) {
        let _ = self.end(RDMA_USER_CM_CMD_DESTROY_ID, self.id);
    }
}
