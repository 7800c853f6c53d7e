//! The report in words.

use std::fmt::{self, Display, Formatter};

use super::report::{Connection, Counts, End, Event, Line, Occurrence, Outcome, Pairing, Summary};

impl Display for Line {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Event(Occurrence { frame, time, from, to, event }) => {
                write!(f, "{frame:>6} {time:>10.6}  {from} > {to}  {event}")
            }
            Self::Note { frame, text } => write!(f, "{frame:>6} {:>10}  {text}", "note"),
            Self::Connection(connection) => connection.fmt(f),
            Self::Summary(summary) => summary.fmt(f),
        }
    }
}

impl Display for End {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}", self.address)?;
        self.qpn.map_or(Ok(()), |qpn| write!(f, "/{qpn:#08x}"))
    }
}

fn millis(seconds: f64) -> String {
    format!("{:.3} ms", seconds * 1e3)
}

impl Display for Event {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Message { operation, psn, bytes, immediate } => {
                write!(f, "{operation} at PSN {psn}")?;
                bytes.map_or(Ok(()), |bytes| write!(f, ", {bytes} bytes"))?;
                immediate.map_or(Ok(()), |immediate| write!(f, ", immediate {immediate:#x}"))
            }
            Self::Hold { psn, seconds, outcome } => {
                let outcome = match outcome {
                    Outcome::Committed => "then committed",
                    Outcome::Rejected => "then rejected",
                    Outcome::Failed => "then failed, with its outcome unknown",
                    Outcome::Undecided => "and undecided at the end",
                };
                write!(f, "PSN {psn} was held for {}, {outcome}", millis(*seconds))
            }
            Self::Reject { psn, reason } => {
                write!(f, "PSN {psn} is rejected alone, reason {reason}")
            }
            Self::Times { psn, seen_seconds, decided_seconds } => {
                let [seen, decided] =
                    [seen_seconds, decided_seconds].map(|s| s.map_or("never".into(), millis));
                write!(f, "PSN {psn}, once placed: seen {seen}, decided {decided}")
            }
            Self::Retransmit { psn } => write!(f, "retransmits from PSN {psn}"),
            Self::Repeat { offset, bytes } => write!(f, "repeats {bytes} stream bytes at {offset}"),
            Self::Gap { psn, packets } => {
                write!(f, "skips {packets} from PSN {psn}: lost on the way here, or by the capture")
            }
            Self::Nak { psn, code, reason } => {
                let meaning = match *code {
                    "receiver_not_ready" => "no receive is posted, or the responder asks for time",
                    "sequence_error" => "a packet was lost or overtaken",
                    "invalid_request" => "a wrong length or opcode, or a hold that expired",
                    "remote_access" => "a wrong rkey, range or access right",
                    "remote_operation" => "rejected, or a fault in the responder",
                    _ => "a code that no standard gives",
                };
                write!(f, "PSN {psn} gets a NAK, {}: {meaning}", code.replace('_', " "))?;
                reason.map_or(Ok(()), |reason| write!(f, " (reason {reason})"))
            }
            Self::BadIcrc => f.write_str("bad ICRC: changed on the way, so the receiver drops it"),
            Self::Cnp => f.write_str("CNP: asks the sender to slow down"),
            Self::Cm { message, detail } => write!(f, "CM {message}: {detail}"),
            Self::Hello { kind, qpn, extensions, commit } => {
                write!(f, "hello ({kind}) from QP {qpn:#08x}: extensions {extensions}")?;
                commit.map_or(Ok(()), |commit| write!(f, ", commit {commit}"))
            }
        }
    }
}

impl Display for Connection {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let [one, other] = &self.ends;
        let how = match self.paired_by {
            Some(Pairing::Cm) => ", paired by the CM",
            Some(Pairing::Hello) => ", paired by a hello",
            Some(Pairing::Psn) => ", paired by PSN",
            None => ", one way",
        };
        write!(
            f,
            "\n{} {} and {}{how}",
            self.service.unwrap_or("Queue pairs"),
            one.end,
            other.end
        )?;
        for side in &self.ends {
            side.sent.as_ref().map_or(Ok(()), |sent| write!(f, "\n  from {}: {sent}", side.end))?;
        }
        Ok(())
    }
}

/// Lists the counts that are not zero, each behind its name.
fn list(f: &mut Formatter, before: &str, counts: &[(&str, u64)]) -> fmt::Result {
    let mut counts = counts.iter().filter(|(_, count)| *count > 0);
    counts.next().map_or(Ok(()), |(name, count)| write!(f, "{before}{name} {count}"))?;
    counts.try_for_each(|(name, count)| write!(f, ", {name} {count}"))
}

impl Display for Counts {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "frames {}", self.frames)?;
        let traffic = [
            ("SENDs", self.sends),
            ("WRITEs", self.writes),
            ("READs", self.reads),
            ("atomics", self.atomics),
            ("other requests", self.other_requests),
            ("bytes", self.bytes),
            ("path MTU", self.path_mtu.unwrap_or(0).into()),
            ("VLAN", self.vlan.unwrap_or(0).into()),
        ];
        list(f, ", ", &traffic)?;
        let trouble = [
            ("packets retransmitted", self.retransmitted),
            ("packets skipped", self.skipped),
            ("sequence NAKs received", self.sequence_naks),
            ("RNR NAKs received", self.rnr_naks),
            ("fatal NAKs received", self.fatal_naks),
            ("rejected alone", self.rejects),
            ("unanswered at the end", self.unanswered),
            ("bad ICRCs", self.bad_icrc),
            ("marked by ECN", self.ecn_marked),
            ("CNPs sent", self.cnps),
        ];
        list(f, "\n    ", &trouble)?;
        if self.holds > 0 {
            write!(
                f,
                "\n    held {}, the longest for {}",
                self.holds,
                millis(self.longest_hold_seconds)
            )?;
        }
        self.extensions
            .as_ref()
            .map_or(Ok(()), |names| write!(f, "\n    extensions offered: {names}"))?;
        let extensions = [
            ("packets digested", self.digested),
            ("probes", self.probes),
            ("delivery frames", self.delivery_frames),
            ("of them repeated", self.delivery_repeats),
        ];
        list(f, "\n    ", &extensions)
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { frames, seconds, roce, connections, .. } = self;
        write!(f, "\nFrames {frames} in {seconds:.6} s, RoCE {roce}, connections {connections}")?;
        let counts = [
            ("RoCEv1", self.roce_v1),
            ("to QP1", self.management),
            ("CNPs", self.cnps),
            ("pause frames", self.pauses),
            ("bad ICRCs", self.bad_icrc),
            ("malformed", self.malformed),
            ("unknown opcodes", self.unknown_opcode),
            ("copies seen at a second place", self.copies),
            ("snapped and so not checked", self.snapped),
            ("not read for want of their rest or their requests", self.unread),
            ("too short to tell", self.too_short),
            ("recorded twice and counted once", self.duplicates),
            ("to an rfx offload port", self.offloaded),
            ("datagrams of several frames", self.segmented),
        ];
        list(f, "\n  ", &counts)?;
        let tunnels: Vec<_> = self.tunnels.iter().map(|(name, count)| (*name, *count)).collect();
        list(f, "\n  carried in ", &tunnels)?;
        self.not_read
            .iter()
            .try_for_each(|(what, count)| write!(f, "\n  not read: {what}, frames {count}"))
    }
}
