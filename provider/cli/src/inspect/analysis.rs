//! Takes a capture's frames in turn, and says what they mean.

use std::collections::BTreeMap;

use rfx_wire::delivery::{self, Chunk, DATA};
use rfx_wire::{Listed, Opcode, Operation, Packet, Report, Service, Syndrome, Times, cm};

use super::duplicates::{Duplicates, Verdict};
use super::file::Record;
use super::flow::Flow;
use super::frame::Roce;
use super::icrc::Icrcs;
use super::layers::{self, NoRoce};
use super::management::Management;
use super::offload::Offload;
use super::paths::Paths;
use super::report::{Connection, Event, Line, Occurrence, Pairing, Side, Summary};
use super::stream::Stream;
use super::table::{Key, Table};
use super::unread::Unread;
use super::{legacy, segments};

/// Past this many bytes, the connections so far are reported and forgotten.
const MEMORY: usize = 64 << 20;
/// How many kinds of unread frames are named.
const MAX_UNREAD_KINDS: usize = 16;

#[derive(Debug, Default)]
pub struct Analysis {
    pub ignore_icrc: bool,
    pub summary: Summary,
    /// What there is to print.
    pub lines: Vec<Line>,
    pub unread: BTreeMap<Unread, u64>,
    duplicates: Duplicates,
    icrcs: Icrcs,
    offload: Offload,
    table: Table,
    management: Management,
    paths: Paths,
    /// The sum of the lanes' own weights.
    weight: usize,
    start: Option<i128>,
    /// Seconds from the first frame to the present one.
    time: f64,
}

impl Analysis {
    pub fn take(&mut self, record: &Record, scratch: &mut Vec<u8>) {
        self.summary.frames += 1;
        if let Some(time) = record.time {
            self.time = (time - *self.start.get_or_insert(time)) as f64 / 1e9;
            self.summary.seconds = self.summary.seconds.max(self.time);
        }
        match layers::find(record) {
            Ok((datagram, tunnels)) => {
                tunnels.iter().for_each(|name| *self.summary.tunnels.entry(name).or_default() += 1);
                self.datagram(datagram, record.is_own, scratch);
            }
            Err(NoRoce::Pause) => self.summary.pauses += 1,
            Err(NoRoce::Cut) => self.summary.too_short += 1,
            Err(NoRoce::Unread(what)) => {
                self.summary.unknown_link += u64::from(matches!(what, Unread::Link(_)));
                if self.unread.len() < MAX_UNREAD_KINDS || self.unread.contains_key(&what) {
                    *self.unread.entry(what).or_default() += 1;
                }
            }
            Err(NoRoce::Other) => {}
        }
        if self.weight + self.table.lanes.len() * Table::LANE > MEMORY {
            self.note(
                "too much to remember: the connections so far follow, and are then counted anew",
            );
            self.close();
        }
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.lines.push(Line::Note { frame: self.summary.frames, text: text.into() });
    }

    fn datagram(&mut self, datagram: Roce, is_own: bool, scratch: &mut Vec<u8>) {
        let matches = datagram.icrc_matches(scratch);
        let stride = (matches != Some(true)).then(|| segments::stride(&datagram, scratch));
        let Some(stride) = stride.flatten() else {
            return self.roce(&datagram, matches, is_own, scratch);
        };
        self.summary.segmented += 1;
        for roce in segments::split(datagram, stride) {
            self.roce(&roce, roce.icrc_matches(scratch), is_own, scratch);
        }
    }

    /// Returns whether the frame has been counted before.
    fn is_duplicate(&mut self, roce: &Roce, key: Key) -> bool {
        match self.duplicates.judge(roce, self.time) {
            Verdict::Sent { is_guess } => {
                self.summary.guessed_repeats += u64::from(is_guess);
                false
            }
            Verdict::Duplicate { is_guess, newly_congested } => {
                self.summary.duplicates += 1;
                self.summary.guessed_duplicates += u64::from(is_guess);
                // A switch marks a frame between the mirror of its ingress and that of its egress.
                if let Some(lane) = self.table.find(key) {
                    self.table.lanes[lane].flow.counts.ecn_marked += u64::from(newly_congested);
                }
                true
            }
        }
    }

    fn roce(
        &mut self,
        roce: &Roce,
        icrc_matches: Option<bool>,
        is_own: bool,
        scratch: &mut Vec<u8>,
    ) {
        self.summary.roce += 1;
        self.summary.roce_v1 += u64::from(roce.way.source_port.is_none());
        self.summary.snapped += u64::from(roce.is_snapped());
        self.summary.offloaded += u64::from(roce.way.offload_port.is_some());
        self.offload.take(roce, is_own);
        let icrc_matches = icrc_matches.filter(|_| !self.ignore_icrc);
        icrc_matches.inspect(|&matches| self.icrcs.take(roce, matches, scratch));
        let intact = icrc_matches != Some(false);
        let packet = roce.packet(scratch);
        let (source, destination) = (roce.way.ip.source(), roce.way.ip.destination());
        let key = |packet: &Packet| Key { source, destination, qpn: packet.headers.bth.dest_qp };
        if !intact {
            // Its receiver drops it, and any of its fields may be wrong.
            self.summary.bad_icrc += 1;
            let lane = packet.and_then(|(packet, _)| self.table.find(key(&packet)));
            lane.inspect(|&lane| self.table.lanes[lane].flow.counts.bad_icrc += 1);
            let ends =
                lane.map_or([source, destination].map(Into::into), |lane| self.table.ends(lane));
            return self.lines.push(Occurrence::line(
                self.summary.frames,
                self.time,
                ends,
                Event::BadIcrc,
            ));
        }
        let Some((packet, whole)) = packet else { return self.summary.malformed += 1 };

        if delivery::OffloadSignal::of(packet.headers.bth.opcode).is_some() {
            return self.summary.management += 1;
        }
        if !is_own && self.is_duplicate(roce, key(&packet)) {
            return;
        }
        if delivery::is_frame(packet.headers.bth.opcode) {
            return if whole { self.path_frame(roce, &packet) } else { self.summary.unread += 1 };
        }
        let Some(index) = self.count_frame(key(&packet), roce) else {
            return self.summary.copies += 1;
        };
        let lane = &self.table.lanes[index];
        if lane.key.qpn == cm::QPN {
            self.summary.management += 1;
            let key = lane.key;
            if let Some(event) =
                whole.then(|| self.management.read(&mut self.table, key, &packet)).flatten()
            {
                let ends = [source, destination].map(Into::into);
                self.lines.push(Occurrence::line(self.summary.frames, self.time, ends, event));
            }
        } else if !legacy::is_frame(packet.headers.bth.opcode) {
            self.packet(index, &packet, whole);
        } else if whole {
            self.legacy_frame(index, &packet);
        } else {
            self.summary.unread += 1;
        }
    }

    /// Counts a frame on its lane, and returns that, unless the frame is a copy from elsewhere.
    fn count_frame(&mut self, key: Key, roce: &Roce) -> Option<usize> {
        let index = self.table.lane(key);
        let lane = &mut self.table.lanes[index];
        if *lane.vantage.get_or_insert(roce.way.vantage) != roce.way.vantage {
            return None;
        }
        lane.source_port = roce.way.source_port;
        let counts = &mut lane.flow.counts;
        (counts.frames, counts.vlan) = (counts.frames + 1, roce.way.vlan);
        counts.ecn_marked += u64::from(roce.way.congested);
        Some(index)
    }

    /// Lets `work` change a lane's flow, and prints what it tells.
    fn with_flow(&mut self, lane: usize, work: impl FnOnce(&mut Flow, f64, &mut dyn FnMut(Event))) {
        let (ends, frame, time) = (self.table.ends(lane), self.summary.frames, self.time);
        let flow = &mut self.table.lanes[lane].flow;
        self.weight -= flow.weight();
        work(flow, time, &mut |event| self.lines.push(Occurrence::line(frame, time, ends, event)));
        self.weight += flow.weight();
    }

    fn packet(&mut self, lane: usize, packet: &Packet, whole: bool) {
        let opcode = packet.headers.bth.opcode;
        let (Some(service), Some(operation)) = (opcode.service(), opcode.operation()) else {
            return self.vendor_packet(lane, packet, whole);
        };
        self.table.lanes[lane].service = Some(match service {
            Service::Rc => "RC",
            Service::Uc => "UC",
            Service::Rd => "RD",
            Service::Ud => "UD",
            Service::Xrc => "XRC",
        });
        if service == Service::Ud {
            self.with_flow(lane, |flow, _, tell| flow.datagram(operation, packet, tell));
        } else if !operation.is_response() {
            let reliable = service != Service::Uc;
            self.with_flow(lane, |flow, time, tell| {
                flow.request(time, operation, packet, reliable, tell)
            });
        } else {
            let psn = packet.headers.bth.psn;
            let syndrome = match packet.headers.aeth {
                Some(aeth) => aeth.syndrome,
                None if operation == Operation::Ack => return self.summary.unread += 1,
                None => Syndrome::ACK,
            };
            let Some(requests) = self.table.answered_by(lane, psn) else {
                // With the requests out of sight, a NAK is still worth telling.
                let ([responder, requester], frame) = (self.table.ends(lane), self.summary.frames);
                return Flow::default().answer(self.time, psn, syndrome, 0, &mut |event| {
                    self.lines.push(Occurrence::line(
                        frame,
                        self.time,
                        [requester, responder],
                        event,
                    ));
                });
            };
            self.with_flow(requests, |flow, time, tell| {
                flow.learn_mtu(operation, packet);
                flow.answer(time, psn, syndrome, 0, tell);
            });
        }
    }

    fn vendor_packet(&mut self, lane: usize, packet: &Packet, whole: bool) {
        match packet.headers.bth.opcode {
            Opcode::CNP => {
                self.summary.cnps += 1;
                self.with_flow(lane, |flow, _, tell| {
                    flow.counts.cnps += 1;
                    tell(Event::Cnp);
                });
            }
            Opcode::PROBE => self.table.lanes[lane].flow.counts.probes += 1,
            Opcode::REPORT | Opcode::TIMES => {
                let requests = self.table.answered_by(lane, packet.headers.bth.psn);
                let Some(requests) = requests.filter(|_| whole) else {
                    return self.summary.unread += 1;
                };
                self.with_flow(requests, |flow, time, tell| reflect(flow, time, packet, tell));
            }
            _ => self.summary.unknown_opcode += 1,
        }
    }

    /// A frame of a path counts for each connection that has a chunk in it.
    fn path_frame(&mut self, roce: &Roce, packet: &Packet) {
        let Ok((header, body)) = delivery::Header::parse(packet) else {
            return self.summary.malformed += 1;
        };
        let misses = self.paths.take(&header);
        for chunk in Chunk::all(if packet.headers.bth.opcode == DATA { body } else { &[] }) {
            let Ok(Chunk { qpn, tag, offset, bytes }) = chunk else {
                return self.summary.malformed += 1;
            };
            let key =
                Key { source: roce.way.ip.source(), destination: roce.way.ip.destination(), qpn };
            let Some(lane) = self.count_frame(key, roce) else { return self.summary.copies += 1 };
            // A capture that has the hellos has the stream from its start, be that lost at first.
            let has_start =
                matches!(self.table.lanes[lane].back, Some((_, Pairing::Hello | Pairing::Cm)));
            self.stream_bytes(
                lane,
                tag.into(),
                if has_start { 0 } else { offset },
                (offset, bytes),
            );
            self.with_stream(lane, |stream| {
                stream.iter_mut().for_each(|it| it.note_misses(misses))
            });
        }
    }

    fn legacy_frame(&mut self, lane: usize, packet: &Packet) {
        let Some(frame) = legacy::Frame::parse(packet) else { return self.summary.malformed += 1 };
        if let Some(back) = self.table.back(lane) {
            self.with_stream(back, |stream| {
                stream.iter_mut().for_each(|it| it.acknowledge(frame.acknowledged))
            });
        }
        let Some((offset, bytes)) = frame.data else {
            return self.table.lanes[lane].flow.counts.delivery_frames += 1;
        };
        // Early in a stream, what came before may have been lost and still be coming.
        let start = if offset < legacy::MAX_SPAN { 0 } else { offset };
        self.stream_bytes(lane, frame.tag, start, (offset, bytes));
    }

    /// Adds bytes to a lane's stream. If that is a new one, it is read from `start` on.
    fn stream_bytes(&mut self, lane: usize, tag: u32, start: u32, (offset, bytes): (u32, &[u8])) {
        let mut repeated = false;
        self.with_stream(lane, |stream| {
            stream.take_if(|stream| stream.tag != tag);
            repeated = stream.get_or_insert_with(|| Stream::new(tag, start)).take(offset, bytes);
        });
        self.with_flow(lane, |flow, _, tell| {
            flow.counts.delivery_frames += 1;
            if repeated {
                flow.counts.delivery_repeats += 1;
                tell(Event::Repeat { offset, bytes: bytes.len() as u32 });
            }
        });
    }

    /// Lets `work` change a lane's stream, and takes the packets that it then has.
    fn with_stream(&mut self, lane: usize, work: impl FnOnce(&mut Option<Stream>)) {
        let mut stream = self.table.lanes[lane].stream.take();
        self.weight -= stream.as_ref().map_or(0, Stream::weight);
        work(&mut stream);
        let (told, skipped) = (self.lines.len(), self.table.lanes[lane].flow.counts.skipped);
        while let Some(bytes) = stream.as_mut().and_then(Stream::next_packet) {
            match Packet::parse(bytes) {
                Ok(packet) => self.packet(lane, &packet, true),
                Err(_) => self.summary.malformed += 1,
            }
        }
        if self.table.lanes[lane].flow.counts.skipped > skipped && self.offload.explains_gap() {
            self.table.lanes[lane].flow.counts.skipped = skipped;
            let is_gap = |line: &mut Line| {
                matches!(line, Line::Event(Occurrence { event: Event::Gap { .. }, .. }))
            };
            self.lines.extract_if(told.., is_gap).for_each(drop);
        }
        self.weight += stream.as_ref().map_or(0, Stream::weight);
        self.table.lanes[lane].stream = stream;
    }

    /// Reports what is wrong with the capture as a whole, the connections, and the totals.
    pub fn finish(&mut self) {
        self.close_streams();
        if let Some(suggestion) = self.icrcs.suggestion() {
            self.note(suggestion);
        }
        if let Some(warning) = self.offload.warning() {
            self.note(warning);
        }
        let Summary { guessed_duplicates, guessed_repeats, .. } = self.summary;
        if guessed_duplicates + guessed_repeats > 0 {
            self.note(format!(
                "cannot tell for sure whether some frames were sent twice or recorded twice, since \
                 no IP ID tells them apart: {guessed_duplicates} count as recorded twice, and \
                 {guessed_repeats} as sent twice; capture at one place to be sure"
            ));
        }
        self.close();
        let names = self.unread.iter().map(|(what, count)| (what.to_string(), *count));
        self.summary.not_read = names.collect();
        self.lines.push(Line::Summary(self.summary.clone()));
    }

    fn close_streams(&mut self) {
        for lane in 0..self.table.lanes.len() {
            self.with_stream(lane, |stream| stream.iter_mut().for_each(Stream::close));
        }
    }

    /// Reports the connections, and forgets them.
    fn close(&mut self) {
        self.close_streams();
        for lane in 0..self.table.lanes.len() {
            self.with_flow(lane, |flow, time, tell| flow.close(time, tell));
        }
        let table = std::mem::take(&mut self.table);
        self.weight = 0;
        for (index, lane) in table.lanes.iter().enumerate() {
            let back = table.back(index);
            let is_silent = back.is_none() && lane.flow.counts.frames == 0;
            if lane.key.qpn == cm::QPN || is_silent || back.is_some_and(|back| back < index) {
                continue;
            }
            let [from, to] = table.ends(index);
            let back = back.map(|back| &table.lanes[back]);
            let sides = [(from, Some(lane)), (to, back)];
            self.summary.connections += 1;
            self.lines.push(Line::Connection(Box::new(Connection {
                service: lane.service.or(back.and_then(|back| back.service)),
                paired_by: lane.back.map(|(_, pairing)| pairing),
                ends: sides.map(|(end, lane)| Side {
                    end,
                    sent: lane.map(|lane| lane.flow.counts.clone()),
                }),
            })));
        }
    }
}

fn reflect(flow: &mut Flow, time: f64, packet: &Packet, tell: &mut dyn FnMut(Event)) {
    if let Some((report, list)) = Report::parse(packet) {
        for Listed { psn, outcome } in list {
            if let rfx_wire::Outcome::Rejected(reason) = outcome {
                flow.reject(time, psn, reason, tell);
            }
        }
        flow.answer(time, report.psn, report.aeth.syndrome, report.reason, tell);
        if report.waiting {
            flow.hold(report.psn + 1);
        }
    } else if let Some(Times { psn, stages: [placed, seen, decided] }) = Times::parse(packet) {
        let after = |stage: Option<u64>| Some(stage?.checked_sub(placed?)? as f64 / 1e9);
        tell(Event::Times {
            psn: psn.get(),
            seen_seconds: after(seen),
            decided_seconds: after(decided),
        });
    }
}
