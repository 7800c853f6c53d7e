//! A receiver's thread: it accepts connections, clears away those that have ended, and answers
//! senders that settle their outcomes while the program is not receiving.

use std::net::{Ipv6Addr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rfx_transport::session::Fate;
use rfx_wire::session::{Greeting, Welcome};

use super::intake::{Link, Peer, Shared};
use super::message::fate_of;
use crate::memory::Parcels;
use crate::message::MessageId;
use crate::port::gid_of;
use crate::worker::Inbox;
use crate::{Access, CommitMode, ConnectRequest, Error, Listener, QpOptions, sys, wait};

/// How often it looks at its connections, while it has any, and at its interfaces otherwise.
const TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// A session's sender has deadlines of its own, and would only send the message again.
const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// The length of a question's payload.
const QUESTION_LEN: u32 = size_of::<MessageId>() as u32;

pub(super) struct Acceptor {
    pub shared: Arc<Shared>,
    /// One for each device.
    pub listeners: Vec<Listener>,
}

impl Acceptor {
    pub fn run(self) {
        let (shared, waker, mut contexts) = (&*self.shared, wait::unparker(), 0..);
        while !shared.bell.is_ending() {
            self.clear_away();
            for (device, listener) in self.listeners.iter().enumerate() {
                for (request, context) in
                    std::iter::from_fn(|| listener.poll_or_arm(&waker)).zip(&mut contexts)
                {
                    // Its sender is rejected, and tries again.
                    let _ = self.accept(device, request, context);
                }
            }
            let _ = shared.look();
            self.answer_questions();
            if shared.queues.iter().all(|cq| cq.device().nic().port().removed) {
                shared.state.lock().is_cut_off = true;
            }
            shared.on_tick();
            let has_peers = !shared.peers.lock().is_empty();
            thread::park_timeout(if has_peers { TICK } else { IDLE_TICK });
        }
    }

    fn accept(&self, device: usize, request: ConnectRequest, context: u64) -> Result<(), Error> {
        let Shared { options, queues, state, peers, budget, .. } = &*self.shared;
        if peers.lock().len() >= options.max_connections {
            return request.reject(b"the receiver has its limit of connections");
        }
        let (cq, greeting) = (&queues[device], Greeting::parse(request.private_data()));
        let (domain, parcels) = (cq.device().protection_domain(), Arc::new(Parcels::elastic()));
        let memory = domain.register_parcels(parcels.clone(), Access::LOCAL_WRITE)?;
        let max_len = options.max_len.max(greeting.map_or(0, |_| QUESTION_LEN));
        let inbox = Arc::new(Inbox::new(parcels, memory.key(), max_len, budget.clone()));
        let qp = domain.queue_pair(&QpOptions { context, ..QpOptions::new(cq, cq) })?;
        qp.receive_into(inbox.clone());
        qp.change_commit_settings(|settings| {
            (settings.mode, settings.window) = (CommitMode::Explicit, options.window);
            settings.lone_rejects = true;
            settings.hold_limit = greeting.map_or(settings.hold_limit, |_| FOR_EVER);
        })?;

        let peer = request.peer_addr();
        let mut locked = state.lock();
        let (reader, epoch) = greeting.map(|it| locked.ledger.open(it, sys::random_u64())).unzip();
        locked.links.insert(context, (Arc::new(Link { peer, device, inbox }), reader));
        drop(locked);
        let welcome = epoch.map(|epoch| self.welcome(epoch, peer).encode());
        let accepted = request.accept(qp, welcome.as_ref().map_or(&[], |bytes| bytes));
        let connection = accepted.inspect_err(|_| self.forget(context))?;
        peers.lock().insert(context, Peer { connection, _memory: memory });
        Ok(())
    }

    /// It tells of the addresses that `peer` could use in place of the one that it has.
    fn welcome(&self, epoch: u64, peer: SocketAddr) -> Welcome {
        let Shared { options, queues, .. } = &*self.shared;
        let (bound, ports) =
            (self.listeners[0].local_addr().ip(), queues.iter().map(|cq| cq.device().nic().port()));
        let all = ports.flat_map(|port| port.ethernet.addresses.clone());
        let is_usable = |&own: &std::net::IpAddr| {
            let is_far_reaching = !own.is_loopback() && !gid_of(own).is_unicast_link_local();
            bound.is_unspecified() && own.is_ipv4() == peer.is_ipv4() && is_far_reaching
        };
        let mut others = all.filter(is_usable).map(gid_of);
        Welcome {
            epoch,
            max_len: options.max_len,
            window: options.window,
            window_bytes: options.window_bytes,
            addresses: std::array::from_fn(|_| others.next().unwrap_or(Ipv6Addr::UNSPECIFIED)),
        }
    }

    fn clear_away(&self) {
        let mut peers = self.shared.peers.lock();
        let ended = Vec::from_iter(peers.extract_if(|_, peer| peer.connection.is_closed()));
        drop(peers);
        ended.into_iter().for_each(|(context, _)| self.forget(context));
    }

    fn forget(&self, context: u64) {
        let state = &mut *self.shared.state.lock();
        if let Some((_, Some(reader))) = state.links.remove(&context) {
            state.ledger.close(reader);
        }
    }

    fn answer_questions(&self) {
        let questions = std::mem::take(&mut self.shared.state.lock().questions);
        for (held, id) in questions {
            let recall = self.shared.options.recall.as_ref();
            let fate = match recall
                .and_then(|recall| catch_unwind(AssertUnwindSafe(|| recall(id))).ok())
            {
                Some(Some(verdict)) => fate_of(verdict).0,
                Some(None) => Fate::NotReceived,
                None => Fate::Unknown,
            };
            // It cannot fail for a session.
            let _ = self.shared.answer(&mut [(held, &fate)]);
        }
    }
}
