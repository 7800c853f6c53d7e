//! Waiting for a peer on another host whose process is stopped, as by Ctrl-Z or a debugger.

use std::net::SocketAddr;
use std::time::Duration;

use rfx_transport::cm::Presence;
use rfx_transport::{QueuePair as Transport, Time};
use rfx_wire::{Hello, HelloKind, Qpn};

use crate::network::{AddressVector, Network};

/// How soon to look again: while it is not yet clear that the process is stopped, and once it is.
const SHORT_WAIT: Duration = Duration::from_millis(4);
const LONG_WAIT: Duration = Duration::from_millis(64);

#[derive(Debug, Default)]
pub(crate) struct StoppedPeer {
    /// The last queue pair to send a hello, and its presence port. A hello counts even before this
    /// end is connected, since the peer may be stopped by then.
    heard: Option<(Qpn, SocketAddr)>,
    is_awaited: bool,
}

impl StoppedPeer {
    /// `av` leads to the peer, once there is one.
    pub fn on_hello(&mut self, hello: &Hello, process: SocketAddr, av: Option<&AddressVector>) {
        let is_from_peer = av.is_none_or(|av| leads_to(av, (hello.from, process)));
        if is_from_peer && hello.kind != HelloKind::Refusal {
            self.heard = Some((hello.from, process));
        }
    }

    /// An answer is overdue. While the peer is stopped, that costs no retry.
    pub(super) fn on_overdue(
        &mut self,
        now: Time,
        transport: &mut Transport,
        av: &AddressVector,
        network: &Network,
    ) {
        // Most timeouts are a lost frame's, and not worth an inquiry.
        if !std::mem::take(&mut self.is_awaited) && !transport.is_running_out_of_retries() {
            return;
        }
        let process = self.heard.filter(|&heard| leads_to(av, heard));
        let wait = match process.map(|(_, process)| network.presence_of(process)) {
            Some(Presence::Slow) => SHORT_WAIT,
            Some(Presence::Stopped) => {
                transport.restore_retries();
                LONG_WAIT
            }
            _ => return,
        };
        self.is_awaited = true;
        transport.postpone_retries(now, now + wait);
    }
}

fn leads_to(av: &AddressVector, (qpn, process): (Qpn, SocketAddr)) -> bool {
    (av.remote, av.envelope.ip.destination()) == (qpn, process.ip())
}
