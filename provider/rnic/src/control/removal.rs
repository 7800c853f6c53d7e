//! What becomes of a device whose interface is gone. Its links are tied to that interface, so it
//! fails all that its program could be waiting for.

use rfx_transport::State;

use super::Qp1;
use crate::network::PortEvent;
use crate::worker::Workers;

/// The port must already say that it is removed, so that no queue pair is set up behind this.
pub(super) fn fail_device(workers: &Workers, qp1: &Qp1) {
    // The line goes first, since many programs exit at their first failed completion.
    workers.nic.network.raise(PortEvent::Warning(workers.nic.port().removal().to_string()));
    let mut all = Vec::new();
    workers.each_qp(|qp| all.push(qp.data.id));
    for qp in all {
        workers.with_qp(qp, |qp| {
            if qp.transport.state() != State::Reset {
                qp.step(|qp, _, env| qp.enter(env, State::Error));
                qp.transmit();
            }
        });
    }
    qp1.with(workers, |manager, env| env.on_removal(manager));
}
