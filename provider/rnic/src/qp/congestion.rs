//! A queue pair's rate, and its answer to frames that the network has marked.

use rfx_wire::{Envelope, Frame, Packet};

use super::QueuePair;
use super::session::Session;
use crate::engine::{Engine, Path};
use crate::port::frame_len;
use crate::{CongestionSettings, Error, Mtu};

/// Congestion control and pacing.
impl QueuePair {
    /// Sends at most `kbps` kbit/s from now on, which must be 1000 or more. 0 lifts the limit.
    ///
    /// Whole frames count, READ responses among them. ACKs neither count nor wait.
    pub fn set_rate_limit(&self, kbps: u32) -> Result<(), Error> {
        self.change_congestion_settings(|settings| settings.rate_limit_kbps = kbps)
    }

    /// How it answers congestion, and its rate limit.
    pub fn congestion_settings(&self) -> CongestionSettings {
        *self.qp.locked.lock().transport.congestion_settings()
    }

    /// Changes them, in any state: all that `change` does, or nothing. They outlast a reset.
    pub fn change_congestion_settings(
        &self,
        change: impl FnOnce(&mut CongestionSettings),
    ) -> Result<(), Error> {
        self.device.engine().refuse_if_inherited()?;
        let before = self.congestion_settings();
        let mut after = before;
        change(&mut after);
        self.qp.act(self.device.engine(), |qp, _, _| {
            let settings = qp.congestion_settings().with_changes(before, after);
            qp.set_congestion_settings(settings).map_err(Error::invalid)
        })
    }

    /// The rate in kbit/s that a limit or congestion holds it to now, or `None` at full rate.
    pub fn paced_rate_kbps(&self) -> Option<u32> {
        self.qp.act(self.device.engine(), |qp, now, _| qp.paced_rate_kbps(now))
    }
}

impl Session<'_> {
    /// Sends the CNP that a marked frame calls for. One that finds the link full is dropped.
    #[cold]
    pub(super) fn answer_mark(&mut self, engine: &Engine, frame: &Frame) {
        let cnp = self.step(|qp, now, host| qp.on_mark(now, host, &frame.packet));
        if let (Some(cnp), Some(path)) = (cnp, &self.locked.path) {
            send_cnp(engine, path, cnp, self.locked.transport.congestion_settings().cnp_dscp as u8);
        }
    }
}

fn send_cnp(engine: &Engine, path: &Path, packet: Packet, dscp: u8) {
    let envelope = Envelope { traffic_class: dscp << 2, ..path.envelope }.ecn_capable(true);
    let lane = engine.lane(path);
    let sent = lane.link.transmit_to(path.remote.get(), frame_len(Mtu::B256), 1, &mut |frame| {
        Some(Frame { envelope, packet }.emit(frame))
    });
    engine.stats.add(lane.sent, sent);
}
