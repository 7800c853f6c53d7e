//! The commands for an ID that only the kernel has.

use std::mem::offset_of;

use crate::abi::rdma_cm::*;
use crate::boundary::Result;
use crate::cm::file::FileId;
use crate::cm::message::Message;
use crate::cm::table::Table;

/// Passes the command on if it is for such an ID, and returns whether it was.
pub fn if_kernels(table: &mut Table, file: FileId, message: Message) -> Result<bool> {
    let cmd = message.header()?.cmd;
    let Some(offset) = id_offset(cmd) else { return Ok(false) };
    let handle = message.member(offset);
    let context = table.context(file, handle)?;
    let Some(id) = context.only_kernels() else {
        return Ok(false);
    };
    let accept = (cmd == RDMA_USER_CM_CMD_ACCEPT).then(|| message.body::<rdma_ucm_accept>());
    let accept = accept.filter(|accept| accept.conn_param.valid != 0);
    id.pass(message, offset, accept.map(|_| handle))?;
    if let Some(accept) = accept {
        context.uid = Some(accept.uid);
    }
    if cmd == RDMA_USER_CM_CMD_LISTEN {
        context.set_backlog(message.body::<rdma_ucm_listen>().backlog);
    }
    Ok(true)
}

/// Where a command names its ID. Those that make, move or end a handle are never passed on whole.
fn id_offset(cmd: u32) -> Option<usize> {
    Some(match cmd {
        RDMA_USER_CM_CMD_SET_OPTION => offset_of!(rdma_ucm_set_option, id),
        RDMA_USER_CM_CMD_BIND_IP => offset_of!(rdma_ucm_bind_ip, id),
        RDMA_USER_CM_CMD_RESOLVE_IP => offset_of!(rdma_ucm_resolve_ip, id),
        RDMA_USER_CM_CMD_RESOLVE_ROUTE => offset_of!(rdma_ucm_resolve_route, id),
        RDMA_USER_CM_CMD_QUERY_ROUTE => offset_of!(rdma_ucm_query, id),
        RDMA_USER_CM_CMD_INIT_QP_ATTR => offset_of!(rdma_ucm_init_qp_attr, id),
        RDMA_USER_CM_CMD_LISTEN => offset_of!(rdma_ucm_listen, id),
        RDMA_USER_CM_CMD_CONNECT => offset_of!(rdma_ucm_connect, id),
        RDMA_USER_CM_CMD_ACCEPT => offset_of!(rdma_ucm_accept, id),
        RDMA_USER_CM_CMD_REJECT => offset_of!(rdma_ucm_reject, id),
        RDMA_USER_CM_CMD_NOTIFY => offset_of!(rdma_ucm_notify, id),
        RDMA_USER_CM_CMD_DISCONNECT => offset_of!(rdma_ucm_disconnect, id),
        _ => return None,
    })
}
