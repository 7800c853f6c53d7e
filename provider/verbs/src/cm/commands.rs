//! The commands that librdmacm writes to a channel.

use std::mem::offset_of;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use rfx_rnic::State;
use rfx_rnic::cm::{Channel, PortSpace, Service, reason};

use super::context::{Context, Setting};
use super::file::FileId;
use super::kernel::{KernelId, forward};
use super::message::Message;
use super::table::{self, Group, Posted, Table};
use super::{choice, convert, events};
use crate::abi::rdma_cm::*;
use crate::abi::verbs::{IBV_EVENT_COMM_EST, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use crate::boundary::{EINVAL, ENOENT, EOPNOTSUPP, Errno, Result, ensure};

#[derive(Clone, Copy)]
pub enum Outcome {
    Done,
    /// The command asks for an event, and there is none yet.
    NoEvent,
    NotAChannel,
}

pub fn execute(file: FileId, message: Message) -> Result<Outcome> {
    let table = &mut *table::lock();
    if !table.knows(file) {
        return Ok(Outcome::NotAChannel);
    }
    let channel = table.channel(file)?;
    if forward::if_kernels(table, file, message)? {
        return Ok(Outcome::Done);
    }
    let mut call = Call { table, file, message };
    match message.header()?.cmd {
        RDMA_USER_CM_CMD_GET_EVENT => {
            let Some(notice) = channel.take() else { return Ok(Outcome::NoEvent) };
            let rdma_ucm_get_event { response } = message.body();
            message.respond(response, events::report(call.table, file, notice)?)
        }
        RDMA_USER_CM_CMD_CREATE_ID => call.create_id(message.body()),
        RDMA_USER_CM_CMD_DESTROY_ID => call.destroy_id(message.body()),
        RDMA_USER_CM_CMD_MIGRATE_ID => call.migrate_id(message.body()),
        RDMA_USER_CM_CMD_SET_OPTION => call.set_option(message.body()),
        RDMA_USER_CM_CMD_BIND_IP => call.bind(message.body()),
        RDMA_USER_CM_CMD_RESOLVE_IP => call.resolve_address(message.body()),
        RDMA_USER_CM_CMD_RESOLVE_ROUTE => call.resolve_route(message.body()),
        RDMA_USER_CM_CMD_QUERY_ROUTE => call.query_route(message.body()),
        RDMA_USER_CM_CMD_INIT_QP_ATTR => call.init_qp_attr(message.body()),
        RDMA_USER_CM_CMD_LISTEN => call.listen(message.body()),
        RDMA_USER_CM_CMD_CONNECT => call.connect(message.body()),
        RDMA_USER_CM_CMD_ACCEPT => call.accept(message.body()),
        RDMA_USER_CM_CMD_REJECT => call.reject(message.body()),
        RDMA_USER_CM_CMD_NOTIFY => call.notify(message.body()),
        RDMA_USER_CM_CMD_DISCONNECT => call.disconnect(message.body()),
        RDMA_USER_CM_CMD_JOIN_IP_MCAST => call.join(message.body()),
        RDMA_USER_CM_CMD_LEAVE_MCAST => call.leave(message.body()),
        RDMA_USER_CM_CMD_WRITE_CM_EVENT => call.write_event(message.body()),
        // This is librdmacm's probe for AF_IB. Refused, it sends only the commands for IP.
        RDMA_USER_CM_CMD_BIND => Err(Errno(libc::EAFNOSUPPORT)),
        _ => Err(EOPNOTSUPP),
    }?;
    Ok(Outcome::Done)
}

struct Call<'a> {
    table: &'a mut Table,
    file: FileId,
    message: Message,
}

impl Call<'_> {
    fn id(&mut self, handle: u32) -> Result<&rfx_rnic::cm::Id> {
        self.table.id(self.file, handle)
    }

    fn create_id(&mut self, command: rdma_ucm_create_id) -> Result<()> {
        let space = PortSpace::new(command.ps.into()).ok_or(EINVAL)?;
        let transport = match space {
            PortSpace::Tcp => Service::Rc,
            PortSpace::Udp | PortSpace::Ipoib => Service::Ud,
            PortSpace::Ib => convert::transport(command.qp_type)?,
        };
        let handle = self.table.add(Context::new(Some(command.uid), self.file, space, transport));
        self.message.respond(command.response, handle)
    }

    fn destroy_id(&mut self, command: rdma_ucm_destroy_id) -> Result<()> {
        let reported = self.table.context(self.file, command.id)?.reported;
        self.table.remove(command.id);
        self.message.respond(command.response, reported)
    }

    /// It is written to the new channel, and names the old one.
    fn migrate_id(&mut self, command: rdma_ucm_migrate_id) -> Result<()> {
        let old = FileId::of(command.fd.cast_signed()).ok_or(EINVAL)?;
        self.table.migrate(old, command.id, self.file)?;
        self.message.respond(command.response, self.table.context(self.file, command.id)?.reported)
    }

    fn write_event(&mut self, command: rdma_ucm_write_cm_event) -> Result<()> {
        let rdma_ucm_write_cm_event { id, event, status, arg32, .. } = command;
        ensure([EventType::User as u32, EventType::Internal as u32].contains(&event), EINVAL)?;
        self.table.context(self.file, id)?.uid.ok_or(EINVAL)?;
        let mut response = rdma_ucm_event_resp { event, status, ..Default::default() };
        response.param.arg32 = arg32;
        self.table.post(id, Posted { response, request: None });
        Ok(())
    }

    fn set_option(&mut self, command: rdma_ucm_set_option) -> Result<()> {
        let (message, rdma_ucm_set_option { optval, optlen, .. }) = (self.message, command);
        let byte = || message.option(optval, optlen).map(|[byte]| byte);
        let flag = || message.option(optval, optlen).map(|int| i32::from_ne_bytes(int) != 0);
        // The other level sets an InfiniBand path.
        ensure(command.level == RDMA_OPTION_ID, EOPNOTSUPP)?;
        let context = self.table.context(self.file, command.id)?;
        context.set(match command.optname {
            RDMA_OPTION_ID_TOS => Setting::TrafficClass(byte()?),
            RDMA_OPTION_ID_REUSEADDR => Setting::ReuseAddress(flag()?),
            RDMA_OPTION_ID_AFONLY => Setting::V6Only(flag()?),
            RDMA_OPTION_ID_ACK_TIMEOUT => {
                let reliable = matches!(context.transport, Service::Rc | Service::Xrc);
                ensure(byte()? <= 31 && reliable, EINVAL)?;
                Setting::AckTimeout(byte()?)
            }
            _ => return Err(Errno(libc::ENOSYS)),
        });
        Ok(())
    }

    fn bind(&mut self, command: rdma_ucm_bind_ip) -> Result<()> {
        let at = convert::from_sockaddr(&command.addr)?.ok_or(EINVAL)?;
        let is_unbound = self.table.context(self.file, command.id)?.local().is_none();
        if is_unbound && choice::is_kernels(&mut self.table.kernel, at) {
            return self.hand_to_kernel(command.id, offset_of!(rdma_ucm_bind_ip, id));
        }
        self.bind_to(command.id, at)
    }

    /// Passes the command on, and if it succeeds, leaves the context to the kernel for good.
    fn hand_to_kernel(&mut self, handle: u32, id_offset: usize) -> Result<()> {
        let had_one = self.table.context(self.file, handle)?.kernel.is_some();
        let outcome = self.table.kernel_id(self.file, handle)?.pass(self.message, id_offset, None);
        if outcome.is_ok() {
            self.table.place(self.file, handle, &[])?;
        } else if !had_one {
            self.table.context(self.file, handle)?.kernel = None;
        }
        outcome
    }

    /// Takes a wildcard's port on the kernel's devices too. Only its being in use there is a
    /// failure: a process may well have no access to them, or to a low port.
    fn bind_on_kernel(&mut self, handle: u32) -> Result<()> {
        let local = self.table.context(self.file, handle)?.local();
        let Some(at) = local.filter(|at| at.ip().is_unspecified()) else { return Ok(()) };
        let Err(errno) = self.table.kernel_id(self.file, handle).and_then(|id| id.bind(at)) else {
            return Ok(());
        };
        self.table.context(self.file, handle)?.kernel = None;
        // The kernel says the latter where one of the two that want a port has a wildcard.
        let is_taken = matches!(errno.0, libc::EADDRINUSE | libc::EADDRNOTAVAIL);
        ensure(!is_taken, Errno(libc::EADDRINUSE))
    }

    /// On several devices it takes the same port, on all or on none.
    fn bind_to(&mut self, handle: u32, at: SocketAddr) -> Result<()> {
        /// How often a port that the first device picked may turn out to be in use on another.
        const TRIES: usize = 8;
        ensure(self.table.context(self.file, handle)?.local().is_none(), EINVAL)?;
        let devices = choice::to_bind(at);
        let mut outcome = Ok(());
        for _ in 0..if at.port() == 0 { TRIES } else { 1 } {
            self.table.place(self.file, handle, &devices)?;
            let context = self.table.context(self.file, handle)?;
            let ours = context.ids().try_for_each(|id| id.bind(context.local().unwrap_or(at)));
            let has_port = context.local().is_some();
            outcome = ours.map_err(Errno::from).and_then(|()| self.bind_on_kernel(handle));
            if outcome.is_ok() || !has_port {
                break;
            }
            self.table.place(self.file, handle, &[])?;
        }
        outcome
    }

    fn resolve_address(&mut self, command: rdma_ucm_resolve_ip) -> Result<()> {
        let source = convert::from_sockaddr(&command.src_addr)?;
        let peer = convert::from_sockaddr(&command.dst_addr)?.ok_or(EINVAL)?;
        // A kernel answers for a known neighbour however short the timeout is. We need a thread to
        // be scheduled first.
        let timeout = Duration::from_millis(command.timeout_ms.max(1000).into());
        let context = self.table.context(self.file, command.id)?;
        let (bound, on_several) = (context.local(), context.live.len() > 1);
        let may_move = bound.is_none() || context.kernel.is_some();
        if may_move && choice::kernel_reaches(&mut self.table.kernel, source, peer) {
            return self.hand_to_kernel(command.id, offset_of!(rdma_ucm_resolve_ip, id));
        }
        if bound.is_none() || on_several {
            self.table.place(self.file, command.id, &[choice::to_reach(source, peer)])?;
        }
        self.id(command.id)?.resolve_address(source, peer, timeout)?;
        self.table.context(self.file, command.id)?.kernel = None;
        Ok(())
    }

    fn resolve_route(&mut self, command: rdma_ucm_resolve_route) -> Result<()> {
        Ok(self.id(command.id)?.resolve_route()?)
    }

    fn query_route(&mut self, command: rdma_ucm_query) -> Result<()> {
        let info = self.id(command.id)?.info();
        let port = self.table.context(self.file, command.id)?.live[0].1.port();
        self.message.respond(command.response, convert::route(&info, &port))
    }

    fn init_qp_attr(&mut self, command: rdma_ucm_init_qp_attr) -> Result<()> {
        let state = match command.qp_state {
            IBV_QPS_INIT => State::Init,
            IBV_QPS_RTR => State::Rtr,
            IBV_QPS_RTS => State::Rts,
            _ => return Err(EINVAL),
        };
        let attributes = self.id(command.id)?.attributes(state)?;
        self.message.respond(command.response, convert::qp_attr(&attributes))
    }

    fn listen(&mut self, command: rdma_ucm_listen) -> Result<()> {
        if self.table.context(self.file, command.id)?.local().is_none() {
            self.bind_to(command.id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let context = self.table.context(self.file, command.id)?;
        context.ids().try_for_each(|id| id.listen(command.backlog))?;
        context.set_backlog(command.backlog);
        let on_kernel =
            |id: &KernelId| id.pass(self.message, offset_of!(rdma_ucm_listen, id), None);
        context.kernel.as_ref().map_or(Ok(()), on_kernel)
    }

    fn connect(&mut self, command: rdma_ucm_connect) -> Result<()> {
        ensure(command.conn_param.valid != 0, EINVAL)?;
        Ok(self.id(command.id)?.connect(&convert::offer(&command.conn_param, command.ece), None)?)
    }

    /// Without parameters, this is the side that connected, confirming.
    fn accept(&mut self, command: rdma_ucm_accept) -> Result<()> {
        let channel = self.table.channel(self.file)?;
        let id = self.id(command.id)?;
        if command.conn_param.valid == 0 {
            return Ok(id.confirm()?);
        }
        // Moved first, so that ESTABLISHED cannot land behind an event that followed it.
        id.migrate(&channel);
        let accepted = id.accept(&convert::offer(&command.conn_param, command.ece));
        let context = self.table.context(self.file, command.id)?;
        if accepted.is_ok() {
            context.uid = Some(command.uid);
        } else if context.uid.is_none() {
            context.ids().for_each(|id| id.migrate(&Channel::default()));
        }
        Ok(accepted?)
    }

    fn reject(&mut self, command: rdma_ucm_reject) -> Result<()> {
        let reason = match command.reason.into() {
            0 => reason::CONSUMER,
            allowed @ (reason::CONSUMER | reason::VENDOR_OPTION) => allowed,
            _ => return Err(EINVAL),
        };
        let private_data = &command.private_data[..command.private_data_len.into()];
        Ok(self.id(command.id)?.reject(reason, private_data)?)
    }

    fn notify(&mut self, command: rdma_ucm_notify) -> Result<()> {
        ensure(command.event == IBV_EVENT_COMM_EST, EINVAL)?;
        Ok(self.id(command.id)?.establish()?)
    }

    fn disconnect(&mut self, command: rdma_ucm_disconnect) -> Result<()> {
        Ok(self.id(command.id)?.disconnect()?)
    }

    fn join(&mut self, command: rdma_ucm_join_ip_mcast) -> Result<()> {
        let address = convert::from_sockaddr(&command.addr)?.ok_or(EINVAL)?;
        let handle = self.table.new_handle();
        let (uid, context) = (command.uid, command.id);
        let joined = self.table.context(self.file, context).and_then(|context| {
            context.only_kernels().map(|id| id.join(command.addr, handle)).transpose()
        });
        let kernel = joined.unwrap_or(None);
        self.table.groups.insert(handle, Group { uid, context, reported: 0, kernel });
        let joined = joined.and_then(|kernel| match kernel {
            Some(_) => Ok(()),
            None => Ok(self.id(context)?.join(address.ip(), handle)?),
        });
        joined.inspect_err(|_| _ = self.table.remove_group(handle))?;
        self.message.respond(command.response, handle)
    }

    fn leave(&mut self, command: rdma_ucm_destroy_id) -> Result<()> {
        let &Group { context, reported, kernel, .. } =
            self.table.groups.get(&command.id).ok_or(ENOENT)?;
        match kernel {
            Some(group) => self.table.kernel_id(self.file, context)?.leave(group)?,
            None => self.id(context)?.leave(command.id),
        }
        self.table.remove_group(command.id);
        self.message.respond(command.response, reported)
    }
}
