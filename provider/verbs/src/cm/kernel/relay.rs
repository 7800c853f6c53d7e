//! The thread that moves the kernel's events to the program's channels.

use std::sync::Arc;

use rfx_rnic::spawn_without_signals;

use super::node::{self, Node};
use crate::abi::rdma_cm::EventType;
use crate::boundary::{ENOENT, Errno, Result, guard};
use crate::cm::table::{self, Posted};

/// It runs until the kernel refuses the node, or that has been replaced and its last ID is gone.
pub fn start(node: &Arc<Node>) -> Result<()> {
    let (descriptors, node) = (node.descriptors(), Arc::downgrade(node));
    let relay = move || {
        let step = || move_one(&node.upgrade().ok_or(ENOENT)?);
        while matches!(guard(step), Ok(()) | Err(Errno(libc::EAGAIN))) {
            descriptors.await_event();
        }
    };
    spawn_without_signals("rfx-kernel-cm", relay)?;
    Ok(())
}

/// The table is locked first, so that the handle cannot pass to another ID meanwhile.
fn move_one(node: &Arc<Node>) -> Result<()> {
    let table = &mut *table::lock();
    let response = node.take_event()?;
    let handle = node::handle_of(response.uid);
    let is_request = response.event == EventType::ConnectRequest as u32;
    let request = is_request.then(|| node.adopt(response.id));
    // The kernel's backlog never fills, since we empty it. As there, one too many is rejected.
    if !(is_request && table.backlog_is_full(handle)) {
        table.post(handle, Posted { response, request });
    }
    Ok(())
}
