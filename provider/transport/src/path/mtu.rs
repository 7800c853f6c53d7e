//! How long a frame may be. The program vouches only for its path MTU, so a longer frame is tried
//! as padding first, and given up if it stops arriving.

use rfx_wire::{Headers, Mtu};

use super::sent_frames::{ReportedFrames, SentFrame};
use crate::Time;
use crate::timer::MILLISECOND;

/// What an MTU of 1500 leaves for a packet, under IPv6.
const ETHERNET: usize = 1500 - 52;
/// No frame is longer, whatever the links take.
const JUMBO: usize = 16 << 10;
/// The pause between trials doubles from the first to the last.
const FIRST_PAUSE: u64 = 2 * MILLISECOND;
const LAST_PAUSE: u64 = 10_000 * MILLISECOND;
/// The most trials that await a report.
const TRIALS: usize = 16;
/// Frames of a length that is lost in this many round trips in a row may be too long for the path.
const STRIKES: u8 = 6;

/// Lengths are those of packets, from the BTH on.
#[derive(Debug)]
pub(super) struct MtuDiscovery {
    /// What the least path MTU of any queue pair allows.
    safe: usize,
    proven: usize,
    /// The number and length of each padded frame that may yet be reported.
    trials: Vec<(u64, usize)>,
    last_tried: usize,
    next_trial: Time,
    pause: u64,
    /// The shortest frame that was lost since one as long arrived, in how many round trips such
    /// frames were, and when the last of those was counted.
    suspect: usize,
    strikes: u8,
    struck: Time,
}

impl Default for MtuDiscovery {
    fn default() -> Self {
        Self {
            safe: JUMBO,
            proven: 0,
            trials: Vec::new(),
            last_tried: 0,
            next_trial: Time(0),
            pause: FIRST_PAUSE,
            suspect: usize::MAX,
            strikes: 0,
            struck: Time(0),
        }
    }
}

impl MtuDiscovery {
    /// A queue pair with this path MTU has joined.
    pub fn admit(&mut self, mtu: Mtu) {
        self.safe = self.safe.min(mtu.bytes() as usize + Headers::MAX_RC_LEN);
    }

    #[inline]
    pub fn limit(&self) -> usize {
        self.proven.max(self.safe)
    }

    /// The length that frame `number` is to try, if a trial is due. The links take `links`.
    #[inline]
    pub fn trial(&mut self, now: Time, number: u64, links: usize) -> Option<usize> {
        let links = links.min(JUMBO);
        if links <= self.limit() || now < self.next_trial {
            return None;
        }
        // Between two jumbo links there may be an ordinary one.
        let lower = self.last_tried == links && (self.limit() + 1..links).contains(&ETHERNET);
        self.last_tried = if lower { ETHERNET } else { links };
        if self.trials.len() == TRIALS {
            self.trials.remove(0);
        }
        self.trials.push((number, self.last_tried));
        self.wait(now);
        Some(self.last_tried)
    }

    /// Whether no report can tell it anything.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.trials.is_empty() && self.strikes == 0
    }

    #[inline(always)]
    pub fn on_report(&mut self, report: &ReportedFrames) {
        if !self.trials.is_empty() {
            self.settle_trials(report.clone());
        }
    }

    #[cold]
    fn settle_trials(&mut self, report: ReportedFrames) {
        let arrived = self.trials.iter().filter(|&&(number, _)| report.contains(number));
        self.proven = arrived.fold(self.proven, |proven, &(_, len)| proven.max(len));
        self.trials.retain(|&(number, _)| number >= report.run.end);
    }

    #[inline]
    pub fn on_arrival(&mut self, frame: &SentFrame) {
        if usize::from(frame.len) >= self.suspect {
            (self.suspect, self.strikes) = (usize::MAX, 0);
        }
    }

    pub fn on_loss(&mut self, now: Time, frame: &SentFrame) {
        if usize::from(frame.len) <= self.safe || frame.time < self.struck {
            return;
        }
        self.suspect = self.suspect.min(frame.len.into());
        (self.strikes, self.struck) = (self.strikes + 1, now);
        if self.strikes == STRIKES {
            (self.proven, self.last_tried, self.suspect, self.strikes) = (0, 0, usize::MAX, 0);
            self.wait(now);
        }
    }

    fn wait(&mut self, now: Time) {
        self.next_trial = now.after(self.pause);
        self.pause = LAST_PAUSE.min(self.pause * 2);
    }
}
