//! Which of a path's queue pairs sends next.
//!
//! ACKs and NAKs go first. A queue pair that has just got something to send then has a short turn,
//! and if that was not enough, long turns among the others that have much. Frames serve the two
//! kinds in alternation, so neither a small message nor a large one waits for all of the other kind.

use std::hint::cold_path;

use super::Member;
use crate::ring::Ring;

/// The bytes of a long turn.
const QUANTUM: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turn {
    /// For ACKs and NAKs alone, which no window holds back.
    Answer,
    /// Until the frame is full.
    Short,
    Long,
}

/// Whether a queue pair has answers and other packets to send, or is queued for each.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Demand {
    pub answers: bool,
    pub data: bool,
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    /// The only member that is queued, and what for. Most paths have one, which needs no queue.
    lone: Option<(Member, Demand)>,
    /// Whether any of these three has an entry. There is no lone member then.
    has_queues: bool,
    answers: Ring<Member>,
    short: Ring<Member>,
    long: Ring<Member>,
    /// How much of its long turn the first in that queue has had.
    spent: usize,
    long_goes_first: bool,
    /// A round ends when all that were queued at its start have had a turn. So many have not.
    pub round: u8,
    short_in_round: usize,
    long_in_round: usize,
    /// The serials of members that have left, and may still be queued.
    departed: Vec<u32>,
}

impl Scheduler {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.lone.is_none() && !self.has_queues
    }

    #[inline(always)]
    pub fn has_answers(&self) -> bool {
        self.lone.map_or(!self.answers.is_empty(), |(_, wants)| wants.answers)
    }

    #[inline(always)]
    pub fn has_data(&self) -> bool {
        self.lone.map_or(!self.short.is_empty() || !self.long.is_empty(), |(_, wants)| wants.data)
    }

    /// Queues `member` for what it `wants`, which is something, unless it is `queued` for that.
    #[inline(always)]
    pub fn enqueue(&mut self, member: Member, wants: Demand, queued: &mut Demand) {
        if self.is_empty() {
            (self.lone, *queued) = (Some((member, wants)), wants);
        } else {
            cold_path();
            self.enqueue_among_others(member, wants, queued);
        }
    }

    #[inline(never)]
    fn enqueue_among_others(&mut self, member: Member, wants: Demand, queued: &mut Demand) {
        if let Some((_, had)) = self.lone.as_mut().filter(|(lone, _)| *lone == member) {
            *had = Demand { answers: had.answers | wants.answers, data: had.data | wants.data };
            *queued = *had;
        } else {
            self.queue_lone();
            self.push(member, wants, queued);
        }
    }

    /// Moves the lone member, if there is one, into the queues.
    fn queue_lone(&mut self) {
        if let Some((member, wants)) = self.lone.take() {
            self.push(member, wants, &mut Demand::default());
        }
    }

    #[inline]
    fn push(&mut self, member: Member, wants: Demand, queued: &mut Demand) {
        if wants.answers && !std::mem::replace(&mut queued.answers, true) {
            self.answers.push_back(member);
        }
        if wants.data && !std::mem::replace(&mut queued.data, true) {
            self.short.push_back(member);
        }
        self.has_queues = self.answers.len() + self.short.len() + self.long.len() > 0;
    }

    /// As [`Self::start_frame`], for a frame in which the lone member is sure to have its turn.
    #[inline(always)]
    pub fn start_lone_frame(&mut self) {
        self.round = self.round.wrapping_add(1);
    }

    pub fn start_frame(&mut self) {
        self.long_goes_first = !self.long_goes_first;
        if self.short_in_round + self.long_in_round == 0 {
            self.round = self.round.wrapping_add(1);
            let lone = self.lone.is_some_and(|(_, wants)| wants.data);
            self.short_in_round = self.short.len() + usize::from(lone);
            self.long_in_round = self.long.len();
        }
    }

    /// The only member that is queued. One that has used up its short turn is never lone.
    #[inline(always)]
    pub fn lone(&self) -> Option<Member> {
        self.lone.map(|(member, _)| member)
    }

    /// Whose turn it is. Unless the window `is_open`, only answers have one.
    #[inline(always)]
    pub fn next(&self, is_open: bool) -> Option<(Member, Turn)> {
        match self.lone {
            Some((member, wants)) if wants.data && is_open => return Some((member, Turn::Short)),
            Some((member, wants)) => return wants.answers.then_some((member, Turn::Answer)),
            None => {}
        }
        let data = if !is_open {
            None
        } else if !self.long.is_empty() && (self.long_goes_first || self.short.is_empty()) {
            self.long.front().map(|&long| (long, Turn::Long))
        } else {
            self.short.front().map(|&short| (short, Turn::Short))
        };
        match self.answers.front() {
            // Every turn starts with the answers, so one serves for both.
            Some(&first) if data.is_none_or(|(member, _)| member != first) => {
                Some((first, Turn::Answer))
            }
            _ => data,
        }
    }

    /// The lone member has sent all that it had.
    #[inline(always)]
    pub fn end_lone_turn(&mut self, queued: &mut Demand) {
        (self.lone, self.short_in_round, *queued) = (None, 0, Demand::default());
    }

    /// `member` has added `bytes` in its turn, and still `wants` this much.
    #[inline]
    pub fn end_turn(
        &mut self,
        (member, turn): (Member, Turn),
        bytes: usize,
        wants: Demand,
        queued: &mut Demand,
    ) {
        self.queue_lone();
        if !wants.answers && self.answers.pop_front_if(|first| *first == member).is_some() {
            queued.answers = false;
        }
        let has_ended = match turn {
            Turn::Short if self.short.pop_front_if(|first| *first == member).is_some() => {
                self.short_in_round = self.short_in_round.saturating_sub(1);
                true
            }
            Turn::Long if self.long.front() == Some(&member) => {
                self.spent += bytes;
                let has_ended = !wants.data || self.spent >= QUANTUM;
                if has_ended {
                    self.long.discard_front();
                    (self.spent, self.long_in_round) = (0, self.long_in_round.saturating_sub(1));
                }
                has_ended
            }
            _ => false,
        };
        if has_ended {
            queued.data = wants.data;
            if wants.data {
                self.long.push_back(member);
            }
        }
        self.push(member, wants, queued);
    }

    /// A queued member has left, and `remaining` stay. Its turns would clear it out, but a path
    /// whose peer is silent gives none.
    pub fn forget(&mut self, member: Member, remaining: usize) {
        self.lone.take_if(|(lone, _)| *lone == member).inspect(|_| self.short_in_round = 0);
        self.departed.push(member.serial());
        if self.departed.len() > remaining {
            let mut departed = std::mem::take(&mut self.departed);
            departed.sort_unstable();
            for queue in [&mut self.answers, &mut self.short, &mut self.long] {
                queue.retain(|member| departed.binary_search(&member.serial()).is_err());
            }
            self.has_queues = self.answers.len() + self.short.len() + self.long.len() > 0;
            self.short_in_round = self.short_in_round.min(self.short.len());
            self.long_in_round = self.long_in_round.min(self.long.len());
        }
    }
}
