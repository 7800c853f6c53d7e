//! One capture as mirrors, tunnels and dump tools give it.

use rfx_interop::{Run, capture};

use crate::formats::{big_endian_pcap, save};
use crate::recorded::rxe;
use crate::{Report, inspect, tshark};

const ETHERNET: usize = 1;
const ERF: usize = 197;

/// A name, and what becomes of each frame.
type Form = (&'static str, fn(&[u8]) -> Vec<u8>);

fn be(number: usize) -> [u8; 2] {
    (number as u16).to_be_bytes()
}

fn ethernet(ethertype: usize, header: &[u8], body: &[u8]) -> Vec<u8> {
    [&[2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2][..], &be(ethertype), header, body].concat()
}

fn tagged(tags: &[u8], frame: &[u8]) -> Vec<u8> {
    [&frame[..12], tags, &frame[12..]].concat()
}

fn ipv4(protocol: u8, body: &[u8]) -> Vec<u8> {
    let rest = [0, 0, 0, 0, 64, protocol, 0, 0, 198, 51, 100, 1, 198, 51, 100, 2];
    ethernet(0x0800, &[&[0x45, 0][..], &be(20 + body.len()), &rest].concat(), body)
}

fn ipv6(protocol: u8, body: &[u8]) -> Vec<u8> {
    let header = [&[0x60, 0, 0, 0][..], &be(body.len()), &[protocol, 64], &[0xfd; 32]].concat();
    ethernet(0x86dd, &header, body)
}

fn udp(port: usize, header: &[u8], body: &[u8]) -> Vec<u8> {
    let len = be(8 + header.len() + body.len());
    ipv4(17, &[&be(50_000)[..], &be(port), &len, &[0, 0], header, body].concat())
}

fn gre(flags: u8, protocol: usize, header: &[u8], body: &[u8]) -> Vec<u8> {
    ipv4(47, &[&[flags, 0][..], &be(protocol), header, body].concat())
}

pub fn erspan_2(session: u8, frame: &[u8]) -> Vec<u8> {
    gre(0x10, 0x88be, &[0, 0, 0, 7, 0x10, 0, 0, session, 0, 0, 0, 0], frame)
}

fn erspan_3(flags: usize, subheader: &[u8], body: &[u8]) -> Vec<u8> {
    let header = [&[0, 0, 0, 7, 0x20, 0, 0, 1, 9, 9, 9, 9, 0, 0][..], &be(flags), subheader];
    gre(0x10, 0x22eb, &header.concat(), body)
}

fn vxlan(frame: &[u8]) -> Vec<u8> {
    udp(4789, &[8, 0, 0, 0, 0, 0, 5, 0], frame)
}

fn erf(kind: u8, headers: &[u8], frame: &[u8]) -> Vec<u8> {
    let record_len = be(16 + headers.len() + frame.len());
    [&[0; 8][..], &[kind, 4], &record_len, &[0, 0], &be(frame.len()), headers, frame].concat()
}

/// Those in which tshark finds the RoCE too.
const WITNESSED: &[Form] = &[
    ("erspan-1", |frame| gre(0, 0x88be, &[], frame)),
    ("erspan-2", |frame| erspan_2(1, frame)),
    ("erspan-3", |frame| erspan_3(0, &[], frame)),
    ("erspan-3-subheader", |frame| erspan_3(1, &[3 << 2, 0, 0, 0, 0, 0, 0, 0], frame)),
    ("gre-ethernet", |frame| gre(0xb0, 0x6558, &[0; 12], frame)),
    ("gre-ip", |frame| gre(0, 0x0800, &[], &frame[14..])),
    ("gre-in-udp", |frame| udp(4754, &[0, 0, 0x65, 0x58], frame)),
    ("vxlan", vxlan),
    ("vxlan-gpe", |frame| udp(4790, &[0x0c, 0, 0, 1, 0, 0, 5, 0], &frame[14..])),
    ("geneve", |frame| udp(6081, &[1, 0, 0x65, 0x58, 0, 0, 5, 0, 0xff, 1, 1, 0], frame)),
    ("tzsp", |frame| udp(37008, &[1, 0, 0, 1, 0, 41, 2, 0, 99, 1], frame)),
    ("ip-in-ip", |frame| ipv4(4, &frame[14..])),
    ("ip-in-ipv6", |frame| ipv6(60, &[&[4, 0, 1, 4, 0, 0, 0, 0], &frame[14..]].concat())),
    ("etherip", |frame| ipv4(97, &[&[0x30, 0], frame].concat())),
    ("mpls", |frame| ethernet(0x8847, &[0, 9, 0, 64, 0, 8, 1, 64], &frame[14..])),
    ("mpls-in-udp", |frame| udp(6635, &[0, 8, 1, 64], &frame[14..])),
    ("nsh", |frame| ethernet(0x894f, &[0x0f, 0xc2, 2, 3, 0, 0, 1, 9], frame)),
    ("pbb", |frame| ethernet(0x88e7, &[0, 0, 0, 9], frame)),
    ("vn-tag", |frame| tagged(&[0x89, 0x26, 0, 1, 0, 2], frame)),
    ("e-tag", |frame| tagged(&[0x89, 0x3f, 0, 0, 0, 1, 0, 0], frame)),
    ("cisco-metadata", |frame| tagged(&[0x89, 0x09, 1, 1, 0, 1, 0, 9], frame)),
    ("arista", |frame| tagged(&[0xd2, 0x8b, 0, 1, 0, 0x10, 0, 0, 0, 1, 0, 0, 0, 2], frame)),
    ("trailer", |frame| [&erspan_2(1, &[frame, &[0xee; 4]].concat())[..], &[0xdd; 20]].concat()),
    ("nested", |frame| tagged(&[0x88, 0xa8, 0, 9, 0x81, 0, 0, 7], &erspan_2(1, &vxlan(frame)))),
];

const UNWITNESSED: &[Form] = &[
    ("erspan-3-ip", |frame| erspan_3(2 << 10, &[], &frame[14..])),
    ("pseudowire", |frame| ethernet(0x8847, &[0, 8, 1, 64, 0, 0, 0, 0], frame)),
    ("spectrum", |frame| gre(0, 0x8949, &[0; 22], frame)),
];

const ERF_FORMS: &[Form] = &[
    ("erf", |frame| erf(2, &[0, 0], frame)),
    ("erf-extended", |frame| erf(0x82, &[17, 0, 0, 0, 0, 0, 0, 0, 0, 0], frame)),
];
const IBDUMP: Form = ("ibdump", |frame| erf(2, &[], frame));

/// The RoCE frames of a connection's whole life.
fn frames() -> Vec<Vec<u8>> {
    let mut frames = capture::read(&rxe("cm_rping"));
    frames.retain(|frame| rfx_wire::Frame::parse(frame).is_ok());
    frames
}

fn pcap(link_type: usize, wrap: impl Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    big_endian_pcap(link_type, &frames().iter().map(|frame| wrap(frame)).collect::<Vec<_>>())
}

#[test]
fn every_encapsulation_gives_the_same_events_and_connections() {
    let mut expected = Report::of(&save("unwrapped", &pcap(ETHERNET, <[u8]>::to_vec)));
    expected.0.pop();
    let groups =
        [(ETHERNET, WITNESSED), (ETHERNET, UNWITNESSED), (ERF, ERF_FORMS), (ERF, &[IBDUMP])];
    for (link_type, forms) in groups {
        for (name, wrap) in forms {
            let mut report = Report::of(&save(name, &pcap(link_type, wrap)));
            assert_eq!(report.summary("snapped"), 0, "{name}");
            report.0.pop();
            assert_eq!(report, expected, "{name}");
        }
    }
}

#[test]
fn tshark_reads_the_encapsulations_alike() {
    let frame = &frames()[0];
    for (link_type, forms) in [(ETHERNET, WITNESSED), (ERF, ERF_FORMS)] {
        let frames: Vec<_> = forms.iter().map(|(_, wrap)| wrap(frame)).collect();
        let file = save("witnessed", &big_endian_pcap(link_type, &frames));
        let rows = tshark(&file, &[], &["infiniband.bth.destqp", "frame.protocols"]);
        assert_eq!(rows.len(), forms.len());
        for (row, (name, _)) in rows.iter().zip(forms) {
            assert_eq!(row[0], "0x000001", "{name}: {row:?}");
        }
    }
}

#[test]
fn frames_that_a_mirror_cut_short_are_still_counted() {
    let cut = |frame: &[u8]| erspan_2(1, &frame[..frame.len().min(96)]);
    let report = Report::of(&save("mirror-cut", &pcap(ETHERNET, cut)));
    assert_eq!([report.total("sends"), report.summary("bad_icrc")], [8, 0]);
    assert!(report.summary("snapped") > 0);
    assert_eq!(report.0.last().unwrap()["tunnels"]["ERSPAN II"], frames().len());
}

#[test]
fn a_mirrored_frame_in_fragments_is_read_as_far_as_the_first_goes() {
    let fragments = frames().into_iter().flat_map(|frame| {
        let whole = erspan_2(1, &frame);
        let (head, tail) = whole[34..].split_at(72);
        let (mut first, mut second) = (ipv4(47, head), ipv4(47, tail));
        (first[20], second[21]) = (0x20, 72 / 8);
        [first, second]
    });
    let file = save("fragments", &big_endian_pcap(ETHERNET, &fragments.collect::<Vec<_>>()));
    let mut report = Report::of(&file);
    assert_eq!([report.total("sends"), report.summary("bad_icrc")], [8, 0]);
    let summary = report.0.pop().unwrap();
    assert_eq!(summary["not_read"]["later fragments of IP datagrams"], frames().len());
}

#[test]
fn what_is_not_read_is_named() {
    let deep = |frame: &[u8]| (0..12).fold(frame.to_vec(), |frame, _| vxlan(&frame));
    for (bytes, name) in [
        (pcap(ERF, |frame| erf(21, &[], frame)), "native InfiniBand"),
        (pcap(247, <[u8]>::to_vec), "native InfiniBand"),
        (pcap(239, <[u8]>::to_vec), "link type 239 (NFLOG)"),
        (pcap(ETHERNET, |frame| gre(0, 0x1234, &[], frame)), "GRE with protocol 0x1234"),
        (pcap(ETHERNET, |frame| ethernet(0x88e5, &[], frame)), "MACsec"),
        (pcap(ETHERNET, |frame| ipv4(50, frame)), "IPsec"),
        (pcap(ETHERNET, |frame| udp(6343, &[], frame)), "sFlow samples"),
        (pcap(ETHERNET, deep), "frames with more than 32 headers"),
    ] {
        let output = inspect().arg(save("not-read", &bytes)).start().wait();
        assert!(output.status.code() == Some(1) && output.stderr.contains(name), "{output}");
        let summary = Report::parse(&output.stdout).0.pop().unwrap();
        assert_eq!(summary["not_read"][name], frames().len());
    }
}

#[test]
fn headers_that_are_cut_or_changed_anywhere_are_survived() {
    let frame = &frames()[0];
    for (link_type, forms) in [(ETHERNET, WITNESSED), (ETHERNET, UNWITNESSED), (ERF, ERF_FORMS)] {
        let mut damaged = Vec::new();
        for whole in forms.iter().map(|(_, wrap)| wrap(frame)) {
            for at in 0..whole.len().min(200) {
                damaged.push(whole[..at].to_vec());
                for byte in [0, 0x40, 0x8f, 0xff] {
                    damaged.push([&whole[..at], &[byte], &whole[at + 1..]].concat());
                }
            }
        }
        let report = Report::of(&save("damaged-headers", &big_endian_pcap(link_type, &damaged)));
        assert_eq!(report.summary("frames"), damaged.len() as u64);
    }
}
