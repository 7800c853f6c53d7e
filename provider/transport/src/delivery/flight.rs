//! The frames that are on their way, and which of them are lost.
//!
//! Each sending has a number of its own, and each report echoes the newest that has arrived. So a
//! frame is lost if one sent after it has arrived, be it a first sending or a repeat.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::rtt::Rtt;
use crate::Time;
use crate::seq::Seq;

/// On a path that keeps frames in order, this many must overtake a frame for it to be lost at once.
const OVERTAKERS: u64 = 3;
const MAX_DISORDER: Duration = Duration::from_millis(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fate {
    Flying,
    Lost,
    /// Beyond a gap.
    Arrived,
}

/// A stretch of the stream that travels in one frame.
#[derive(Debug, Clone, Copy)]
pub(super) struct Segment {
    pub offset: u64,
    pub len: u16,
    pub repeats: u8,
    fate: Fate,
    /// Its latest sending.
    number: Seq,
    sent: Time,
}

impl Segment {
    #[inline]
    fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }
}

/// What a report has told us.
#[derive(Debug, Default)]
pub(super) struct News {
    pub arrived: u32,
    /// When the echoed frame was sent, if it is among those.
    pub echo_sent: Option<Time>,
}

#[derive(Debug)]
pub(super) struct Flight {
    /// All that is not acknowledged, without a gap.
    segments: VecDeque<Segment>,
    /// One past the last byte that was ever sent.
    end: u64,
    flying: u32,
    lost: u32,
    /// The newest sending that has arrived, and the offset up to which its report was complete.
    echo: Seq,
    known: u64,
    /// How late an overtaken frame has lately been seen to come.
    disorder: Duration,
}

impl Flight {
    pub fn new(echo: Seq) -> Self {
        let (segments, disorder) = (VecDeque::new(), Duration::ZERO);
        Self { segments, end: 0, flying: 0, lost: 0, echo, known: 0, disorder }
    }

    #[inline]
    pub fn start(&self) -> u64 {
        self.segments.front().map_or(self.end, |segment| segment.offset)
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.segments.len()
    }

    #[inline]
    pub fn flying(&self) -> u32 {
        self.flying
    }

    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost > 0
    }

    /// Notes the first sending of the next `len` bytes.
    #[inline]
    pub fn send(&mut self, now: Time, number: Seq, len: usize) -> Segment {
        let (offset, len) = (self.end, len as u16);
        let segment = Segment { offset, len, repeats: 0, fate: Fate::Flying, number, sent: now };
        self.segments.push_back(segment);
        (self.end, self.flying) = (segment.end(), self.flying + 1);
        segment
    }

    /// Notes a repeat of the oldest lost segment, or of its first `limit` bytes.
    pub fn repeat(&mut self, now: Time, number: Seq, limit: usize) -> Option<Segment> {
        let index = self.segments.iter().position(|segment| segment.fate == Fate::Lost)?;
        let whole = self.segments[index];
        let (len, repeats) = (whole.len.min(limit as u16), whole.repeats.saturating_add(1));
        let segment = Segment { len, repeats, fate: Fate::Flying, number, sent: now, ..whole };
        self.segments[index] = segment;
        self.flying += 1;
        if len == whole.len {
            self.lost -= 1;
        } else {
            let rest = Segment { offset: segment.end(), len: whole.len - len, ..whole };
            self.segments.insert(index + 1, rest);
        }
        Some(segment)
    }

    /// Takes the newest report: all before `acknowledged` has arrived, and so have `ranges`.
    #[inline]
    pub fn on_report(
        &mut self,
        now: Time,
        echo: Seq,
        acknowledged: u64,
        ranges: impl Iterator<Item = Range<u64>>,
        whole: bool,
    ) -> News {
        let mut news = News::default();
        while let Some(segment) = self.segments.pop_front_if(|it| it.end() <= acknowledged) {
            self.note_arrival(now, echo, segment, &mut news);
        }
        let (mut index, mut known) = (0, acknowledged);
        for range in ranges {
            while let Some(&segment) = self.segments.get(index).filter(|it| it.end() <= range.end) {
                if segment.offset >= range.start {
                    self.note_arrival(now, echo, segment, &mut news);
                    self.segments[index].fate = Fate::Arrived;
                }
                index += 1;
            }
            known = range.end;
        }
        // A report with gaps that it does not list must not date an older, fuller one forward.
        if whole || known > acknowledged {
            (self.echo, self.known) = (echo, if whole { u64::MAX } else { known });
        }
        news
    }

    #[inline]
    fn note_arrival(&mut self, now: Time, echo: Seq, segment: Segment, news: &mut News) {
        match segment.fate {
            Fate::Arrived => return,
            Fate::Flying => self.flying -= 1,
            Fate::Lost => self.lost -= 1,
        }
        news.arrived += 1;
        if segment.number == echo {
            news.echo_sent = Some(segment.sent);
        }
        let overtaken = segment.number < self.echo && segment.end() <= self.known;
        let repeated_in_vain = segment.number > echo;
        if overtaken || repeated_in_vain {
            let late = if overtaken { now - segment.sent } else { 2 * self.disorder };
            self.disorder = self.disorder.max(late).clamp(MAX_DISORDER / 128, MAX_DISORDER);
        }
    }

    /// Gives up on the frames that are overdue. `lose` is told the number of each, and when it was
    /// sent. Returns when the next will be.
    #[inline]
    pub fn find_losses(
        &mut self,
        now: Time,
        rtt: &Rtt,
        mut lose: impl FnMut(Seq, Time),
    ) -> Option<Time> {
        let (mut next, mut any) = (None::<Time>, false);
        for segment in &mut self.segments {
            if segment.end() > self.known || (segment.number > self.echo && segment.repeats == 0) {
                break;
            }
            if segment.fate != Fate::Flying || segment.number > self.echo {
                continue;
            }
            let due = segment.sent + (rtt.expected() * 5 / 4).max(self.disorder * 5 / 4);
            if due <= now || (self.disorder.is_zero() && self.echo - segment.number >= OVERTAKERS) {
                (segment.fate, any) = (Fate::Lost, true);
                (self.flying, self.lost) = (self.flying - 1, self.lost + 1);
                lose(segment.number, segment.sent);
            } else {
                next = Some(next.map_or(due, |next| next.min(due)));
            }
        }
        if any {
            // Caution costs time with each real loss, so it wears off.
            self.disorder = self.disorder.saturating_sub(self.disorder / 16 + MAX_DISORDER / 4096);
        }
        next
    }

    /// Forgets every segment, as if all up to `end` had arrived.
    pub fn abandon(&mut self, end: u64) {
        *self = Self { end, ..Self::new(self.echo) };
    }

    pub fn trim(&mut self) {
        self.segments.shrink_to_fit();
    }
}
