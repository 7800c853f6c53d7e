//! Takes a capture's frames in turn, and says what they mean.

use rfx_wire::delivery::{self, Chunk, DATA};
use rfx_wire::{Opcode, Operation, Packet, Report, Service, Syndrome, Times, cm};

use super::file::Record;
use super::flow::Flow;
use super::frame::{self, Found, Roce};
use super::legacy;
use super::management::Management;
use super::paths::Paths;
use super::report::{Connection, Event, Line, Occurrence, Pairing, Side, Summary};
use super::stream::Stream;
use super::table::{Key, Table};

/// Past this many bytes, the connections so far are reported and forgotten.
const MEMORY: usize = 64 << 20;

#[derive(Debug, Default)]
pub struct Analysis {
    pub ignore_icrc: bool,
    pub summary: Summary,
    /// What there is to print.
    pub lines: Vec<Line>,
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
        match frame::find(record) {
            Found::Roce(roce) => self.roce(&roce, scratch),
            Found::Pause => self.summary.pauses += 1,
            Found::Cut => self.summary.too_short += 1,
            Found::UnknownLink => self.summary.unknown_link += 1,
            Found::Other => {}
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

    fn roce(&mut self, roce: &Roce, scratch: &mut Vec<u8>) {
        self.summary.roce += 1;
        self.summary.roce_v1 += u64::from(roce.source_port.is_none());
        self.summary.snapped += u64::from(roce.is_snapped());
        let intact = self.ignore_icrc || roce.icrc_matches(scratch) != Some(false);
        let packet = roce.packet(scratch);
        let key = |packet: &Packet| Key {
            source: roce.source,
            destination: roce.destination,
            qpn: packet.headers.bth.dest_qp,
        };
        if !intact {
            // Its receiver drops it, and any of its fields may be wrong.
            self.summary.bad_icrc += 1;
            let lane = packet.and_then(|(packet, _)| self.table.find(key(&packet)));
            lane.inspect(|&lane| self.table.lanes[lane].flow.counts.bad_icrc += 1);
            let ends = lane.map_or([roce.source, roce.destination].map(Into::into), |lane| {
                self.table.ends(lane)
            });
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
                let ends = [roce.source, roce.destination].map(Into::into);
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
        if *lane.vantage.get_or_insert(roce.vantage) != roce.vantage {
            return None;
        }
        lane.source_port = roce.source_port;
        let counts = &mut lane.flow.counts;
        (counts.frames, counts.vlan) = (counts.frames + 1, roce.vlan);
        counts.ecn_marked += u64::from(roce.congested);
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
            let key = Key { source: roce.source, destination: roce.destination, qpn };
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
        while let Some(bytes) = stream.as_mut().and_then(Stream::next_packet) {
            match Packet::parse(bytes) {
                Ok(packet) => self.packet(lane, &packet, true),
                Err(_) => self.summary.malformed += 1,
            }
        }
        self.weight += stream.as_ref().map_or(0, Stream::weight);
        self.table.lanes[lane].stream = stream;
    }

    /// Reports the connections, and forgets them.
    pub fn close(&mut self) {
        let lanes = 0..self.table.lanes.len();
        for lane in lanes.clone() {
            self.with_stream(lane, |stream| stream.iter_mut().for_each(Stream::close));
        }
        for lane in lanes.clone() {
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
    if let Some((report, rejections)) = Report::parse(packet) {
        rejections.for_each(|rejection| flow.reject(time, rejection, tell));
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
