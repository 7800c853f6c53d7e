//! The frames of a path as tcpdump sees them: on an offload port, and many to a datagram.

use rfx_wire::delivery::{self, Chunk, DATA, Header, OffloadSignal, record};
use rfx_wire::{Envelope, Ip, Opcode, Qpn, UDP_PORT};

use crate::Report;
use crate::formats::{big_endian_pcap, editcap, save};

const PORT: u16 = 37008;
const HEADERS: usize = 42;

/// The BTH of a SEND that has one packet.
fn send_only(qpn: u32, psn: u32) -> Vec<u8> {
    [0x0400_ffff, qpn, psn].map(u32::to_be_bytes).concat()
}

fn envelope(source_port: u16, id: u16) -> Envelope {
    let (source, destination) = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
    Envelope {
        source_mac: [2; 6],
        destination_mac: [4; 6],
        vlan: None,
        ip: Ip::V4 { source, destination, id, dont_fragment: true },
        traffic_class: 0,
        hop_limit: 64,
        source_port,
        udp_checksum: 0,
    }
}

/// The UDP payload of a path's frame. One of data holds a SEND whose PSN is `number`.
fn payload(opcode: Opcode, number: u32, envelope: Envelope) -> Vec<u8> {
    let mut frame = vec![0; HEADERS + delivery::OVERHEAD];
    let header = Header { from: 1, to: 2, number: number.into(), ..Header::default() };
    header.emit(opcode, Qpn::new(9), &mut frame[HEADERS..]);
    if opcode == DATA {
        let packet = [&send_only(5, number)[..], &[7; 100]];
        let record = [&record::prefix(112)[..], &packet.concat()].concat();
        frame.extend(Chunk::header(Qpn::new(5), 1, number * record.len() as u32, record.len()));
        frame.extend(record);
    }
    let len = frame.len() - HEADERS;
    frame.extend([0; 4]);
    envelope.seal(&mut frame, len);
    frame.split_off(HEADERS)
}

fn datagram(port: u16, id: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![0; HEADERS + payload.len()];
    envelope(50_000, id).seal(&mut frame, payload.len() - 4);
    frame[36..38].copy_from_slice(&port.to_be_bytes());
    frame[HEADERS..].copy_from_slice(payload);
    frame
}

fn plain(opcode: Opcode, number: u32) -> Vec<u8> {
    datagram(UDP_PORT, 0, &payload(opcode, number, envelope(50_000, 0)))
}

/// SENDs 1 to 8 are in `bulk`.
fn pcap(bulk: Option<Vec<u8>>) -> Vec<u8> {
    let before = [plain(DATA, 0), plain(OffloadSignal::Switch.opcode(), 0)];
    big_endian_pcap(1, &before.into_iter().chain(bulk).chain([plain(DATA, 9)]).collect::<Vec<_>>())
}

#[test]
fn a_datagram_of_many_frames_is_read_on_either_port() {
    let offloaded: Vec<_> = (1..9).flat_map(|it| payload(DATA, it, envelope(PORT, 0))).collect();
    let segments = (1..9).flat_map(|it| payload(DATA, it, envelope(50_000, it as u16 - 1)));
    let on_roce_port = datagram(UDP_PORT, 0, &segments.collect::<Vec<_>>());
    for (bulk, count) in [(datagram(PORT, 777, &offloaded), 8), (on_roce_port, 0)] {
        let file = save("segmented", &pcap(Some(bulk)));
        let report = Report::of(&file);
        assert_eq!([report.total("sends"), report.total("skipped")], [10, 0]);
        let counts = ["offloaded", "segmented", "bad_icrc"].map(|name| report.summary(name));
        assert_eq!(counts, [count, 1, 0]);
        let snapped = Report::of(&editcap("segmented-snapped", "-s450", &file));
        assert_eq!([snapped.total("sends"), snapped.summary("unread")], [4, 1]);
    }
}

#[test]
fn bulk_that_the_filter_left_out_is_told_and_is_no_loss() {
    let report = Report::of(&save("filtered", &pcap(None)));
    assert!(report.notes().contains("offload port"), "{report:?}");
    assert_eq!([report.total("sends"), report.total("skipped")], [2, 0]);
    assert_eq!(report.events("gap").len(), 0);
}

#[test]
fn frames_that_passed_the_capture_by_are_told_and_are_no_loss() {
    let frames = [0, 4].map(|it| datagram(PORT, 777, &payload(DATA, it, envelope(PORT, 0))));
    let report = Report::of(&save("bypassed", &big_endian_pcap(1, &frames)));
    assert!(report.notes().contains("AF_XDP"), "{report:?}");
    assert_eq!([report.total("sends"), report.total("skipped")], [2, 0]);
}

#[test]
fn the_frames_of_a_datagram_may_be_for_different_queue_pairs() {
    let frames = [5, 6].map(|qpn| {
        let bth = send_only(qpn, 0);
        let mut frame = [&[0; HEADERS][..], &bth, &[0; 4]].concat();
        envelope(50_000, qpn as u16).seal(&mut frame, bth.len());
        frame.split_off(HEADERS)
    });
    let file = save("mixed", &big_endian_pcap(1, &[datagram(UDP_PORT, 5, &frames.concat())]));
    assert_eq!(Report::of(&file).total("sends"), 2);
}
