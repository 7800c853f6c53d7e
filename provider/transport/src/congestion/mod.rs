//! Congestion: the [`Controller`]s, CNPs for marked frames, and the pacer that holds a queue pair to
//! its rate.
//!
//! A queue pair at full rate has only its settings here. The rest is made by the first CNP or by
//! a rate limit, and goes once the rate is back.

mod backoff;
mod controller;
mod cubic;
mod dcqcn;
mod pacer;
mod reno;
mod settings;

use std::time::Duration;

pub(crate) use self::backoff::Backoff;
pub(crate) use self::controller::{Acknowledged, Controller, Signal};
pub(crate) use self::cubic::Cubic;
use self::dcqcn::Dcqcn;
use self::pacer::Pacer;
pub use self::settings::CongestionSettings;
use crate::Time;

/// Ethernet, IPv4 and UDP headers, and the ICRC.
const FRAME_OVERHEAD: usize = 46;
/// The longest that a paced requester goes without asking for an ACK. Responders ACK few packets
/// unasked, so a slow message could otherwise outlast the timeout.
const ACK_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(crate) struct Congestion {
    settings: CongestionSettings,
    /// No CNP is sent before then.
    next_cnp: Time,
    paced: Option<Box<Paced>>,
}

#[derive(Debug, Default)]
struct Paced {
    pacer: Pacer,
    /// `None` while only the limit holds.
    dcqcn: Option<Dcqcn>,
    ask_by: Time,
}

impl Congestion {
    pub fn new(settings: CongestionSettings) -> Self {
        let paced = (settings.rate_limit_kbps != 0).then(Box::default);
        Self { settings, next_cnp: Time(0), paced }
    }

    #[inline]
    pub fn settings(&self) -> &CongestionSettings {
        &self.settings
    }

    pub fn configure(&mut self, settings: CongestionSettings) {
        self.settings = settings;
        if let Some(dcqcn) = &mut self.paced.get_or_insert_default().dcqcn {
            dcqcn.settings = settings;
        }
        self.release();
    }

    #[inline]
    pub fn is_paced(&self) -> bool {
        self.paced.is_some()
    }

    /// Until when only ACKs and NAKs may be sent.
    #[inline]
    pub fn closed_until(&self) -> Option<Time> {
        self.paced.as_ref()?.pacer.closed_until()
    }

    /// In Mbit/s, or `None` at full rate.
    pub fn rate(&self) -> Option<f64> {
        let lowered = self.paced.as_ref()?.dcqcn.as_ref().map(Dcqcn::limit);
        lowered.into_iter().chain(self.limit()).reduce(f64::min)
    }

    fn limit(&self) -> Option<f64> {
        let kbps = self.settings.rate_limit_kbps;
        (kbps != 0).then(|| f64::from(kbps) / 1000.0)
    }

    /// Where DCQCN starts and ends.
    fn ceiling(&self) -> f64 {
        let line_rate = f64::from(self.settings.dcqcn_line_rate_mbps);
        self.limit().map_or(line_rate, |limit| limit.min(line_rate))
    }

    /// Whether a marked frame that arrives now is answered with a CNP.
    pub fn on_mark(&mut self, now: Time) -> bool {
        let due = now >= self.next_cnp;
        if due {
            self.next_cnp = now + Duration::from_micros(self.settings.cnp_interval_us.into());
        }
        due
    }

    pub fn on_cnp(&mut self, now: Time) {
        if self.settings.ecn {
            self.lower(now, Signal::Mark);
        }
    }

    /// Frames that no window governs were lost.
    pub fn on_loss(&mut self, now: Time) {
        self.lower(now, Signal::Loss);
    }

    fn lower(&mut self, now: Time, signal: Signal) {
        self.advance(now);
        let ceiling = self.ceiling();
        let dcqcn = &mut self.paced.get_or_insert_default().dcqcn;
        dcqcn
            .get_or_insert_with(|| Dcqcn::new(now, ceiling, self.settings))
            .on_congestion(now, signal);
    }

    /// Brings the rate and the pacer up to `now`.
    #[inline(never)]
    pub fn advance(&mut self, now: Time) {
        let Some(paced) = &mut self.paced else { return };
        paced.pacer.advance(now);
        let Some(dcqcn) = &mut paced.dcqcn else { return };
        dcqcn.advance(now);
        if dcqcn.is_outdated(now) {
            paced.dcqcn = None;
        }
        self.release();
    }

    /// Drops the state that is no longer needed.
    fn release(&mut self) {
        let (ceiling, unlimited) = (self.ceiling(), self.limit().is_none());
        self.paced.take_if(|paced| {
            paced.dcqcn.take_if(|dcqcn| dcqcn.limit() > ceiling);
            unlimited && paced.dcqcn.is_none()
        });
    }

    /// Pays for a packet that is being sent.
    #[inline(never)]
    pub fn charge(&mut self, now: Time, len: usize) {
        if let (Some(rate), Some(paced)) = (self.rate(), &mut self.paced) {
            let bytes = len + FRAME_OVERHEAD;
            paced.pacer.charge(now, bytes, rate, self.settings.max_burst_bytes);
            if let Some(dcqcn) = &mut paced.dcqcn {
                dcqcn.on_sent(now, bytes);
            }
        }
    }

    /// Whether the request that was just paid for should ask for an ACK.
    pub fn wants_ack(&mut self, now: Time) -> bool {
        let Some(paced) = &mut self.paced else { return false };
        let due = paced.pacer.closed_until().is_some_and(|until| until >= paced.ask_by);
        if due {
            paced.ask_by = now + ACK_INTERVAL;
        }
        due
    }
}
