//! The data frames that are on their way, and which of them are lost.
//!
//! A repeat has a number of its own. So a frame is lost if one with a higher number has arrived,
//! and it has not followed in good time.

use std::collections::VecDeque;
use std::hint::cold_path;
use std::ops::Range;

use rfx_wire::delivery as wire;
use smallvec::SmallVec;

use super::rtt::Rtt;
use crate::Time;
use crate::ring::Ring;
use crate::timer::MILLISECOND;

/// On a path that keeps frames in order, this many must overtake a frame for it to be lost at once.
const OVERTAKERS: u64 = 3;
/// The longest that reordering can make a loss wait.
const MAX_DISORDER: u64 = 4 * MILLISECOND;
/// How many lost frames are remembered, in case they were only late.
const REMEMBERED: usize = 32;

#[derive(Debug, Clone, Copy)]
pub(super) struct SentFrame {
    pub number: u64,
    pub time: Time,
    /// Its length from the BTH on.
    pub len: u16,
    /// What it carried, as places in the send buffer.
    pub start: u64,
    pub end: u64,
    /// It left with answers while the window was closed, and takes no room in that. Or answers alone
    /// could keep the window closed to the repeats that they wait for.
    pub is_exempt: bool,
}

/// The frames that the peer says it has.
#[derive(Debug, Clone)]
pub(super) struct ReportedFrames<'a> {
    pub run: Range<u64>,
    /// The body of a status.
    pub older: &'a [u8],
}

impl ReportedFrames<'_> {
    #[inline(always)]
    pub fn contains(&self, number: u64) -> bool {
        self.run.contains(&number) || {
            cold_path();
            wire::ranges(self.run.start, self.older).any(|range| range.contains(&number))
        }
    }
}

/// The frames that one report is the first to tell of.
#[derive(Debug, Clone, Copy)]
pub(super) struct Arrivals {
    pub count: u32,
    /// How many were in flight, these among them.
    pub in_flight: u32,
    /// The number of the last, and when that left.
    pub newest: u64,
    pub sent: Time,
}

/// Each queue is in the order of sending.
#[derive(Debug, Default)]
pub(super) struct SentFrames {
    /// No later frame has been reported.
    unreported: Ring<SentFrame>,
    overtaken: VecDeque<SentFrame>,
    lost: VecDeque<SentFrame>,
    /// How many are in flight, and how many of those count against the window.
    in_flight: u32,
    in_window: u32,
    /// One past the highest number that has been reported.
    reported: u64,
    /// How long after its sending an overtaken frame has lately been reported, in nanoseconds.
    disorder: u64,
}

impl SentFrames {
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Those in flight that count against the window.
    #[inline]
    pub fn in_window(&self) -> u32 {
        self.in_window
    }

    #[inline]
    pub fn has_overtaken(&self) -> bool {
        !self.overtaken.is_empty()
    }

    /// The number of the oldest frame in flight.
    #[inline]
    pub fn oldest(&self) -> Option<u64> {
        let oldest =
            if self.has_overtaken() { self.overtaken.front() } else { self.unreported.front() };
        oldest.map(|frame| frame.number)
    }

    #[inline(always)]
    pub fn push(&mut self, frame: SentFrame) {
        self.in_flight += 1;
        self.in_window += u32::from(!frame.is_exempt);
        self.unreported.push_back(frame);
    }

    /// Takes every frame in flight, if `run` has them all and none was missing before.
    #[inline(always)]
    pub fn take_all(&mut self, run: &Range<u64>) -> Option<Arrivals> {
        let newest = self.unreported.back()?;
        if self.reported < run.start
            || newest.number >= run.end
            || self.has_overtaken()
            || !self.lost.is_empty()
        {
            return None;
        }
        let count = self.in_flight;
        let arrivals =
            Arrivals { count, in_flight: count, newest: newest.number, sent: newest.time };
        self.unreported.forget_all();
        (self.in_flight, self.in_window, self.reported) = (0, 0, run.end);
        Some(arrivals)
    }

    /// Tells `arrived` of each frame that is reported for the first time.
    #[inline(always)]
    pub fn on_report(
        &mut self,
        now: Time,
        report: &ReportedFrames,
        mut arrived: impl FnMut(&SentFrame),
    ) {
        if self.has_overtaken() || !self.lost.is_empty() {
            for frame in self.find_latecomers(now, report.clone()) {
                arrived(&frame);
            }
        }
        self.reported = self.reported.max(report.run.end);
        while let Some(frame) = self.unreported.pop_front_if(|it| it.number < report.run.end) {
            if report.contains(frame.number) {
                arrived(&frame);
                self.land(frame.is_exempt);
            } else {
                cold_path();
                self.overtaken.push_back(frame);
            }
        }
    }

    /// A frame is no longer in flight.
    #[inline(always)]
    fn land(&mut self, is_exempt: bool) {
        self.in_flight -= 1;
        self.in_window -= u32::from(!is_exempt);
    }

    /// Takes out the frames that were overtaken or given up on, and have come after all.
    #[cold]
    fn find_latecomers(&mut self, now: Time, report: ReportedFrames) -> SmallVec<[SentFrame; 4]> {
        let mut latecomers = SmallVec::<[SentFrame; 4]>::new();
        let mut take_from = |frames: &mut VecDeque<SentFrame>| {
            frames.retain(|frame| {
                let has_come = report.contains(frame.number);
                latecomers.extend(has_come.then_some(*frame));
                !has_come
            });
            latecomers.len()
        };
        // Those that were given up on have left the window already.
        let given_up = take_from(&mut self.lost);
        take_from(&mut self.overtaken);
        latecomers[given_up..].iter().for_each(|frame| self.land(frame.is_exempt));
        for frame in &latecomers {
            let late = now.since(frame.time).clamp(MAX_DISORDER / 128, MAX_DISORDER);
            self.disorder = self.disorder.max(late);
        }
        self.lost.retain(|frame| now.since(frame.time) < 2 * MAX_DISORDER);
        latecomers
    }

    /// Gives up on the frames that are overdue, and tells `lose` of each. Returns when the next
    /// will be.
    pub fn find_losses(
        &mut self,
        now: Time,
        rtt: &Rtt,
        mut lose: impl FnMut(&SentFrame),
    ) -> Option<Time> {
        let (patience, before) = (rtt.expected().max(self.disorder) * 5 / 4, self.overtaken.len());
        while let Some(frame) = self.overtaken.pop_front_if(|frame| {
            frame.time.after(patience) <= now
                || self.disorder == 0 && self.reported - frame.number > OVERTAKERS
        }) {
            lose(&frame);
            if self.lost.len() == REMEMBERED {
                self.lost.pop_front();
            }
            self.land(frame.is_exempt);
            self.lost.push_back(frame);
        }
        if self.overtaken.len() < before {
            // Caution costs time with each real loss, so it wears off.
            self.disorder = self.disorder.saturating_sub(self.disorder / 16 + MAX_DISORDER / 4096);
        }
        self.overtaken.front().map(|frame| frame.time.after(patience))
    }
}
