//! The missed wake-up of rxe in Linux 6.1.
//!
//! rxe stops sending while its network driver holds more than 64 of its packets, and it can miss
//! the signal that the driver has let them go. Within a message, rfx's ACKs leave rxe a timeout
//! that ends the stall. Between two messages nothing that a responder sends can end it, so a case
//! that meets exactly that stall is run once more.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::Case;
use super::connection::{Connection, Role, Settings, Work};
use super::verbs::{Op, QP_DRAINED, QP_READY_TO_SEND};
use crate::bed::{Bed, Fate, Frame, Ip, Kind, Psn, Syndrome};

/// How the failure of a case that met the stall begins.
const STALLED: &str = "rxe missed its wake-up between two messages";

/// rxe waits for its driver only once that holds more packets than this.
const DRIVER_LIMIT: usize = 64;

/// How long a woken rxe may take to send.
const WAKE_TIME: Duration = Duration::from_secs(3);

/// Runs `case`, and runs it once more if rxe stalled between two messages. Any other failure stands.
pub fn run_again_if_stalled(case: &Case, bed: &Bed) -> Result<(), String> {
    match case.run(bed) {
        Err(report) if report.starts_with(STALLED) => {
            eprintln!("{report}\nThat is a fault of Linux 6.1. Running {} again.", case.name());
            case.run(bed)
        }
        outcome => outcome,
    }
}

impl Connection<'_> {
    /// Fails the case with a report of the stall, if that is why `work` is overdue. The connection
    /// is of no further use either way.
    #[track_caller]
    pub(super) fn fail_if_rxe_stalled(&mut self, work: &Work) {
        if self.rxe_stalled_before(work) {
            // A panic would kill the program, which can abort the ssh session of the second run.
            self.requester.process.wait();
            panic!("{STALLED}: it did not start {work:?} until more work was posted");
        }
    }

    /// Whether rxe sent everything before `work` and none of it, and needs only another post to go
    /// on. A post does not move an rxe that is waiting for an answer from rfx.
    fn rxe_stalled_before(&mut self, work: &Work) -> bool {
        if !self.requester.device.name.starts_with("rxe")
            || self.requests_from(self.settings.psn) <= DRIVER_LIMIT
            || self.requests_from(work.first_psn) > 0
        {
            return false;
        }
        let nudge = self.plan(Op::Write, 0);
        self.post(&nudge);
        self.requester.poll_send(WAKE_TIME);
        // The nudge is the only packet if `work` was never posted.
        self.requests_from(work.first_psn + 1) > 0
    }

    /// How many of this connection's requests the relay has seen with `psn` or a later one.
    fn requests_from(&self, psn: Psn) -> usize {
        let counts = |frame: &Frame| {
            frame.kind == Kind::Request
                && u64::from(frame.qpn) == self.responder_qpn
                && frame.psn.reaches(psn)
        };
        self.relay().map_or(0, |relay| relay.count(|record| counts(&record.frame)))
    }
}

/// Checks that rfx tells rxe by its packets: rxe's request for an ACK within a message is answered
/// one packet short, and that makes rxe resend nothing.
pub fn ack_within_a_message_stops_short() -> Case {
    case("ack_within_a_message_stops_short", |bed| {
        let mut connection = Connection::open(bed, Role::Responder, Ip::V4);
        // A timeout of 17 s, so that a busy machine causes no resend.
        connection.connect(Settings { timeout: 22, ..connection.defaults() });
        let relay = connection.relay().expect("this case needs a relay");
        let work = connection.plan(Op::Send, 300 * connection.settings.mtu);
        let asks = work.first_psn + 65;
        relay.rule(move |frame| {
            let is_later = frame.kind == Kind::Request && frame.psn.reaches(asks + 1);
            if is_later { Fate::Delay } else { Fate::Pass }
        });

        connection.post(&work);
        relay.wait_for("rxe's request for an ACK is answered", |record| {
            record.frame.says(Syndrome::Ack) && record.frame.acknowledges(asks - 1)
        });
        connection.expect_silence(Duration::from_millis(100));
        assert_eq!(relay.count(|record| record.frame.acknowledges(asks)), 0);
        relay.release();
        connection.expect_success([&work]);
        // One more is allowed for the rare run in which rxe really stalls.
        assert!(connection.requests_from(work.first_psn) <= 300 + 1, "rxe resent packets");
    })
}

/// Checks [`run_again_if_stalled`] against Linux 6.1.
///
/// The real race is too rare to wait for. But rxe 6.1 also does not wake when a queue pair returns
/// from SQD to RTS, so work that was posted in between is left in the same state.
pub fn only_the_stall_is_run_again(bed: &Bed) {
    type Mishap = fn(&mut Connection, &Work);
    let stall: Mishap = |connection, work| {
        connection.requester.tell(&format!("move {QP_DRAINED}"));
        connection.post(work);
        connection.requester.tell(&format!("move {QP_READY_TO_SEND}"));
    };
    let stop_for_good: Mishap = |connection, work| {
        connection.requester.tell(&format!("move {QP_DRAINED}"));
        connection.post(work);
    };
    let lose_the_ack: Mishap = |connection, work| {
        connection.relay().expect("it has a relay").drop_next(usize::MAX, Frame::is_response);
        connection.post(work);
    };
    let never_post: Mishap = |_, _| {};

    for (name, mishap, expected_runs) in [
        ("stall", stall, 2),
        ("stop_for_good", stop_for_good, 1),
        ("lose_the_ack", lose_the_ack, 1),
        ("never_post", never_post, 1),
    ] {
        let runs = Arc::new(AtomicU32::new(0));
        let counter = Arc::clone(&runs);
        let case = case(name, move |bed| {
            let mut connection = Connection::open(bed, Role::Responder, Ip::V4);
            connection.connect(Settings::PERSISTENT);
            let [long, short] = [100_000, 8].map(|length| connection.plan(Op::Send, length));
            connection.perform(&[long]);
            if counter.fetch_add(1, Ordering::Relaxed) > 0 {
                return connection.perform(&[short]);
            }
            mishap(&mut connection, &short);
            connection.expect_silence(Duration::from_millis(500));
            connection.fail_if_rxe_stalled(&short);
            connection.requester.process.wait();
            panic!("{name} is not the stall, as expected");
        });
        let outcome = run_again_if_stalled(&case, bed);
        assert_eq!(runs.load(Ordering::Relaxed), expected_runs, "{name}: {outcome:?}");
        match outcome {
            Ok(()) => assert_eq!(name, "stall"),
            Err(report) => assert!(report.contains("is not the stall"), "{report}"),
        }
    }
}

fn case(name: &str, body: impl Fn(&Bed) + Send + 'static) -> Case {
    let name = format!("rxe_stall::{name}");
    Case { name, ip: Some(Ip::V4), needs_relay: true, body: Box::new(body) }
}
