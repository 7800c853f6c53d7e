//! Events, as librdmacm takes them from a channel.

use rfx_rnic::Address;
use rfx_rnic::cm::{Event, Notice, Offer, QKEY, Service};

use super::context::Context;
use super::convert;
use super::file::FileId;
use super::table::{Posted, Table};
use crate::abi::rdma_cm::*;
use crate::boundary::{ENOENT, Result};
use crate::device::Lease;
use crate::query::ADVERTISED_RD_ATOMIC;

const MULTICAST_QPN: u32 = 0xff_ffff;

/// Counts an event as reported, and describes it.
pub fn report(table: &mut Table, file: FileId, notice: Notice) -> Result<rdma_ucm_event_resp> {
    if let Event::Posted { tag } = notice.event {
        return report_posted(table, file, tag);
    }
    let handle = table.handle_of(notice.key)?;
    let context = table.context(file, handle)?;
    let (uid, space, transport) = (context.uid.ok_or(ENOENT)?, context.space, context.transport);
    let mut response = rdma_ucm_event_resp { uid, id: handle, ..Default::default() };
    let carrying = |private_data| Offer { private_data, ..Offer::default() };
    let (mut offer, mut address) = (Offer::default(), None);

    let (kind, status) = match notice.event {
        Event::AddressResolved => (EventType::AddrResolved, 0),
        Event::AddressError { errno, .. } => (EventType::AddrError, -errno),
        Event::RouteResolved => (EventType::RouteResolved, 0),
        Event::Request { key, offer: theirs } => {
            let listener = context.live.iter().find(|(id, _)| id.key() == notice.key);
            let (listener, lease) = listener.ok_or(ENOENT)?;
            let (id, lease) = (listener.adopt(key).ok_or(ENOENT)?, Lease::take(lease.number)?);
            response.id = table.add(Context::new(None, file, space, transport));
            table.enliven(response.id, id, lease);
            offer = theirs;
            (EventType::ConnectRequest, 0)
        }
        Event::Reply(theirs) => {
            offer = theirs;
            (EventType::ConnectResponse, 0)
        }
        Event::Established => (EventType::Established, 0),
        Event::Rejected { reason, private_data } => {
            offer = carrying(private_data);
            (EventType::Rejected, reason.into())
        }
        Event::TimedOut => (EventType::Unreachable, -libc::ETIMEDOUT),
        Event::Disconnected => (EventType::Disconnected, 0),
        Event::TimeWaitOver => (EventType::TimewaitExit, 0),
        Event::DeviceRemoved => (EventType::DeviceRemoval, 0),
        Event::Found { offer: theirs, address: at } => {
            (offer, address) = (theirs, Some(at));
            (EventType::Established, 0)
        }
        Event::NotFound { status, private_data } => {
            offer = carrying(private_data);
            (EventType::Unreachable, status.into())
        }
        Event::Posted { .. } => unreachable!("it has been reported"),
        Event::Joined { tag, address: group } => {
            let member = table.groups.get_mut(&tag).ok_or(ENOENT)?;
            member.reported += 1;
            (response.uid, response.id) = (member.uid, tag);
            (offer.qpn, offer.qkey, address) = (MULTICAST_QPN, QKEY, Some(group));
            (EventType::MulticastJoin, 0)
        }
    };
    table.context(file, handle)?.reported += 1;

    (response.event, response.status) = (kind as u32, status);
    response.ece = rdma_ucm_ece { vendor_id: offer.vendor, attr_mod: offer.options };
    if transport == Service::Ud {
        response.param.ud = ud_param(&offer, address);
    } else {
        response.param.conn = conn_param(&offer);
    }
    Ok(response)
}

/// Gives the oldest event that was posted for a context or a group the program's names.
fn report_posted(table: &mut Table, file: FileId, handle: u32) -> Result<rdma_ucm_event_resp> {
    let Posted { mut response, request } = table.take_posted(handle)?;
    let (owner, group_uid) = match table.groups.get_mut(&handle) {
        Some(group) => {
            group.reported += 1;
            (group.context, Some(group.uid))
        }
        None => (handle, None),
    };
    let context = table.context(file, owner)?;
    (response.uid, response.id) = (group_uid.or(context.uid).ok_or(ENOENT)?, handle);
    context.reported += 1;
    if request.is_some() {
        let mut new = Context::new(None, file, context.space, context.transport);
        new.kernel = request;
        response.id = table.add(new);
    }
    Ok(response)
}

/// An event gives the depths as its receiver needs them, so they change places. They are within
/// the advertised limits, since a program may pass them straight to `rdma_accept`, which checks that.
fn conn_param(theirs: &Offer) -> rdma_ucm_conn_param {
    let (private_data, private_data_len) = padded(&theirs.private_data);
    rdma_ucm_conn_param {
        qp_num: theirs.qpn,
        private_data,
        private_data_len,
        srq: theirs.srq.into(),
        responder_resources: theirs.initiator_depth.min(ADVERTISED_RD_ATOMIC),
        initiator_depth: theirs.responder_resources.min(ADVERTISED_RD_ATOMIC),
        flow_control: theirs.flow_control.into(),
        retry_count: theirs.retry_count,
        rnr_retry_count: theirs.rnr_retry,
        ..Default::default()
    }
}

fn ud_param(theirs: &Offer, address: Option<Address>) -> rdma_ucm_ud_param {
    let (private_data, private_data_len) = padded(&theirs.private_data);
    rdma_ucm_ud_param {
        qp_num: theirs.qpn,
        qkey: theirs.qkey,
        ah_attr: address.map(convert::ah_attr).unwrap_or_default(),
        private_data,
        private_data_len,
        ..Default::default()
    }
}

fn padded(private_data: &[u8]) -> ([u8; 256], u8) {
    (std::array::from_fn(|i| private_data.get(i).copied().unwrap_or(0)), private_data.len() as u8)
}
