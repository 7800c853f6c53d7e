//! `ibv_open_qp` for a target that another process has created.
//!
//! The queue pair stays in that process. A handle has one line to it for its calls, which also keeps
//! the queue pair alive, and another for its events.

use std::sync::{Arc, Weak};

use rfx_link::sync::Mutex;
use rfx_rnic::{Line, Switchboard, XrcName, spawn_without_signals};

use super::Targets;
use crate::abi::verbs::*;
use crate::boundary::{EINVAL, EIO, Errno, Result, ensure};
use crate::events::EventSource;
use crate::qp::{Listener, Pair};

/// It names the format of the messages too, so that another release's is not misread.
const SERVICE: &str = "targets1";

// A request is one of these, a number, and perhaps attributes. An answer starts with an errno.
const OPEN: u8 = 0;
const LISTEN: u8 = 1;
const MODIFY: u8 = 2;
const QUERY: u8 = 3;

/// Room for any message.
const ROOM: usize = 1024;

pub struct RemoteTarget {
    pub qpn: u32,
    calls: Mutex<Line>,
    events: Arc<Line>,
}

impl RemoteTarget {
    pub fn open(domain: &XrcName, qpn: u32, report_to: &Arc<EventSource>) -> Result<Self> {
        let dial = |purpose| {
            let line = Line::dial(&domain.of(SERVICE, qpn)).or(Err(EINVAL))?;
            call(&line, purpose, qpn, &[])?.0.map(|()| line)
        };
        let (calls, events) = (Mutex::new(dial(OPEN)?), Arc::new(dial(LISTEN)?));
        let (line, source) = (events.clone(), report_to.clone());
        spawn_without_signals("rfx-target", move || {
            while let Some(&[event]) = line.receive(&mut [0]) {
                source.raise(event.into());
            }
            // The queue pair is gone with its process. A handle that is being destroyed hears nothing.
            source.raise(IBV_EVENT_QP_FATAL);
        })?;
        Ok(Self { qpn, calls, events })
    }

    /// As [`Pair::modify_from_c`].
    pub fn modify(&self, attr: &ibv_qp_attr, mask: u32, explain: impl FnOnce(&str)) -> Result<()> {
        let (result, why) = call(&self.calls.lock(), MODIFY, mask, &encode(attr))?;
        if !why.is_empty() {
            explain(&String::from_utf8_lossy(&why));
        }
        result
    }

    /// One that is gone is in the error state.
    pub fn query(&self) -> ibv_qp_attr {
        let answer = call(&self.calls.lock(), QUERY, 0, &[]).ok();
        let gone =
            ibv_qp_attr { qp_state: IBV_QPS_ERR, cur_qp_state: IBV_QPS_ERR, ..Default::default() };
        answer.and_then(|(_, attr)| decode(&attr)).unwrap_or(gone)
    }
}

impl Drop for RemoteTarget {
    fn drop(&mut self) {
        self.events.hang_up();
    }
}

/// The outcome of a request and the rest of its answer, or `EIO` if the other process is gone.
fn call(line: &Line, request: u8, number: u32, rest: &[u8]) -> Result<(Result<()>, Vec<u8>)> {
    line.send(&[&[request], &number.to_ne_bytes()[..], rest].concat()).or(Err(EIO))?;
    let mut buffer = [0; ROOM];
    let (&errno, rest) = line.receive(&mut buffer).and_then(<[u8]>::split_first).ok_or(EIO)?;
    Ok((ensure(errno == 0, Errno(errno.into())), rest.into()))
}

impl Listener for Line {
    fn raise(&self, event_type: u32) {
        // A process that has left so many unread is told that the queue pair has failed.
        if self.send(&[event_type as u8]).is_err() {
            self.hang_up();
        }
    }
}

/// Lets other processes open `targets`, of which `qpn` is one.
pub fn offer(domain: &XrcName, qpn: u32, targets: Arc<Targets>) -> Result<Switchboard> {
    Ok(Switchboard::open(&domain.of(SERVICE, qpn), move |line| _ = serve(line, &targets))?)
}

fn serve(line: &Arc<Line>, targets: &Targets) -> Option<()> {
    let answer = |result: Result<()>, rest: &[u8]| {
        let errno = result.err().map_or(0, |errno| errno.0 as u8);
        line.send(&[&[errno], &rest[..rest.len().min(ROOM - 1)]].concat()).ok()
    };
    let (mut buffer, mut opened) = ([0; ROOM], None::<Arc<Pair>>);
    loop {
        let (&[request, a, b, c, d], rest) = line.receive(&mut buffer)?.split_first_chunk()?;
        let number = u32::from_ne_bytes([a, b, c, d]);
        match request {
            OPEN => {
                opened = targets.find(number);
                answer(ensure(opened.is_some(), EINVAL), &[])?;
            }
            LISTEN => {
                let listener: Weak<Line> = Arc::downgrade(line);
                // No event may overtake the answer, and none that follows it may be missed.
                targets.find(number)?.report_to(listener, || _ = answer(Ok(()), &[]));
            }
            MODIFY => {
                let (attr, mut why) = (decode(rest)?, String::new());
                let result = opened.as_ref()?.modify_from_c(&attr, number, |it| why = it.into());
                answer(result, why.as_bytes())?;
            }
            QUERY => answer(Ok(()), &encode(&opened.as_ref()?.query_to_c()))?,
            _ => return None,
        }
    }
}

/// Makes `encode` and `decode` for the members that rfx uses. The structure itself has padding.
macro_rules! members {
    ($($($name:ident).+: $type:ty,)*) => {
        fn encode(attr: &ibv_qp_attr) -> Vec<u8> {
            let mut bytes = Vec::from(attr.ah_attr.grh.dgid.0);
            $(bytes.extend(attr.$($name).+.to_ne_bytes());)*
            // A program sets only the members that its mask names.
            rfx_usermem::checkers::memcheck::accept(&bytes);
            bytes
        }

        fn decode(mut bytes: &[u8]) -> Option<ibv_qp_attr> {
            let mut attr = ibv_qp_attr::default();
            attr.ah_attr.grh.dgid.0 = bytes.split_off(..16)?.try_into().ok()?;
            $(attr.$($name).+ =
                <$type>::from_ne_bytes(bytes.split_off(..size_of::<$type>())?.try_into().ok()?);)*
            Some(attr)
        }
    };
}

members! {
    qp_state: u32, cur_qp_state: u32, path_mtu: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
    dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, en_sqd_async_notify: u8,
    sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
    timeout: u8, retry_cnt: u8, rnr_retry: u8, rate_limit: u32,
    ah_attr.sl: u8, ah_attr.is_global: u8, ah_attr.port_num: u8, ah_attr.grh.flow_label: u32,
    ah_attr.grh.sgid_index: u8, ah_attr.grh.hop_limit: u8, ah_attr.grh.traffic_class: u8,
}
