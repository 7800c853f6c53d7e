//! When a message passed each stage.

use std::collections::VecDeque;
use std::time::Duration;

use crate::limits::MAX_STAGE_TIMES;

/// When a SEND or WRITE passed each stage. `None` is a stage that it skipped, or that is not known.
///
/// `posted`, `first_sent` and `completed` are on the sending device's clock, and the others on the
/// receiving device's. Subtract only times of one clock.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct StageTimes {
    /// The id that the work was posted with, or for a received message its arrival's number.
    pub id: u64,
    /// It is a message that this queue pair received and held.
    pub received: bool,
    /// It entered the send queue.
    pub posted: Option<Duration>,
    /// Its first packet was first handed to the link.
    pub first_sent: Option<Duration>,
    /// Its last byte was placed.
    pub placed: Option<Duration>,
    /// The receiving program was handed its arrival or receive completion.
    pub seen: Option<Duration>,
    /// It was committed or rejected.
    pub decided: Option<Duration>,
    /// Its sender learned the outcome.
    pub completed: Option<Duration>,
}

impl StageTimes {
    /// With the responder's stages, as the wire gives them.
    pub(crate) fn at_responder(self, stages: [Option<u64>; 3]) -> Self {
        let [placed, seen, decided] = stages.map(|time| time.map(Duration::from_nanos));
        Self { placed, seen, decided, ..self }
    }
}

/// Adds to a queue of times that nobody may be emptying. The oldest makes room.
pub(crate) fn keep<T>(queue: &mut VecDeque<T>, times: T) {
    if queue.len() >= MAX_STAGE_TIMES {
        queue.pop_front();
    }
    queue.push_back(times);
}
