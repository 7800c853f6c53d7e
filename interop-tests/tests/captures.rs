//! Our parser and emitter against frames that real peers sent, and against tshark.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::process::Command;

use rfx_interop::{Run, capture, scratch_dir};
use rfx_wire::{Envelope, Error, Frame, Ip, Opcode, Operation, Packet, Service, UDP_PORT};

#[test]
fn rxe_frames_are_parsed_and_rebuilt() {
    let tally = check_folder(&capture::rxe_folder());
    assert_eq!(tally, FrameCounts { files: 25, roce_v2: 333, roce_v1: 0, other: 12 });
}

#[test]
#[ignore = "needs RFX_TEST_CAPTURES"]
fn extra_frames_are_parsed_and_rebuilt() {
    for folder in capture::extra_folders() {
        let tally = check_folder(&folder);
        println!("{}: {tally:?}", folder.display());
        assert_ne!(tally.roce_v2, 0, "{} holds no RoCEv2", folder.display());
        assert!(tally.roce_v1 > 0 || !folder.join("rocev1.pcap").exists());
    }
}

#[test]
fn tshark_decodes_every_opcode_that_we_emit() {
    let known = |opcode: &Opcode| match (opcode.service(), opcode.operation()) {
        // tshark 4.0 knows neither of these, and looks for an RDETH eight bytes too late.
        (_, Some(Operation::Flush | Operation::AtomicWrite)) | (Some(Service::Rd), _) => false,
        // Our own opcodes are for our own dissector.
        _ if opcode.has_digest() => false,
        (_, operation) => operation.is_some() || *opcode == Opcode::CNP,
    };
    let packets: Vec<_> = (0..=u8::MAX).map(Opcode).filter(known).map(sample_packet).collect();
    assert_eq!(packets.len(), 23 + 12 + 2 + 1 + 23, "RC, UC, UD, CNP and XRC");

    let mut frames = Vec::new();
    for envelope in sample_envelopes() {
        frames.extend(packets.iter().map(|&packet| Frame { envelope, packet }));
    }
    let path = scratch_dir("captures").join("opcodes.pcap");
    capture::write(&path, &frames.iter().map(emit).collect::<Vec<_>>());
    let decoded = tshark(&path);
    assert_eq!(decoded.len(), frames.len());
    for (mut frame, theirs) in frames.into_iter().zip(decoded) {
        let bth = frame.packet.headers.bth;
        let place = format!("opcode {:#04x}", bth.opcode.0);
        assert!(!theirs.contains_key(MALFORMED), "{place} is malformed");
        if bth.opcode.service() == Some(Service::Xrc) {
            // It names these, but decodes nothing after their BTH.
            frame.packet.headers = bth.into();
        } else if bth.opcode != Opcode::CNP {
            assert_eq!(theirs.contains_key(DATA_LEN), !frame.packet.payload.is_empty(), "{place}");
        }
        compare(&frame, theirs, &place);
    }
}

#[derive(Debug, Default, PartialEq)]
struct FrameCounts {
    files: usize,
    roce_v2: usize,
    roce_v1: usize,
    other: usize,
}

/// tshark says which frames are RoCE, so that our parser cannot excuse itself from any.
fn check_folder(folder: &Path) -> FrameCounts {
    let mut tally = FrameCounts::default();
    let files = capture::files(folder);
    tally.files = files.len();
    let mut frames = Vec::new();
    let mut places = Vec::new();
    for file in files {
        for (index, frame) in capture::read(&file).into_iter().enumerate() {
            frames.push(frame);
            places.push(format!("{}, frame {}", file.display(), index + 1));
        }
    }
    // One file for all, because tshark is slow to start.
    let merged = scratch_dir("captures").join(folder.file_name().expect("a folder has a name"));
    capture::write(&merged, &frames);
    let decoded = tshark(&merged);
    assert_eq!(decoded.len(), frames.len());

    for ((bytes, theirs), place) in frames.iter().zip(decoded).zip(places) {
        let v1 = theirs.contains_key("infiniband.grh.sgid");
        if v1 || theirs.get("udp.dstport") == Some(&UDP_PORT.into()) {
            let frame = Frame::parse(bytes).unwrap_or_else(|error| panic!("{place}: {error}"));
            assert_eq!(&emit(&frame), bytes, "{place}");
            compare(&frame, theirs, &place);
            *if v1 { &mut tally.roce_v1 } else { &mut tally.roce_v2 } += 1;
        } else {
            assert_eq!(Frame::parse(bytes), Err(Error::NotRoce), "{place}");
            assert!(!theirs.contains_key("infiniband.bth.opcode"), "{place}");
            tally.other += 1;
        }
    }
    tally
}

fn emit(frame: &Frame) -> Vec<u8> {
    // Not zeroes, so that a byte which is never written shows.
    let mut buffer = vec![0xa5; 8192];
    let len = frame.emit(&mut buffer);
    buffer.truncate(len);
    buffer
}

/// A packet in which every byte of every header differs from its neighbours.
fn sample_packet(opcode: Opcode) -> Packet<'static> {
    let mut bytes: Vec<u8> = (0x11..).step_by(3).take(64).collect();
    bytes[0] = opcode.0;
    bytes[1] = opcode.0 << 6;
    bytes[8] = opcode.0 << 5;
    let headers = Packet::parse(&bytes).expect("64 bytes hold any headers").headers;
    if opcode == Opcode::CNP {
        return Packet { headers, payload: &[0; 16] };
    }
    let carries = |op: Operation| op.is_send() || op.is_write() || op.is_read_response();
    let len = if opcode.operation().is_some_and(carries) { 29 + opcode.0 % 4 } else { 0 };
    Packet { headers, payload: &[0x5a; 32][..len.into()] }
}

fn sample_envelopes() -> [Envelope; 6] {
    let v4 = Ip::V4 {
        source: [192, 0, 2, 1].into(),
        destination: [192, 0, 2, 2].into(),
        id: 0x1234,
        dont_fragment: true,
    };
    let v6 = Ip::V6 {
        source: [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into(),
        destination: [0x2001, 0xdb8, 0, 0, 0, 0, 0, 2].into(),
        flow_label: 0xabcde,
    };
    let grh = Ip::Grh {
        source: Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped(),
        destination: Ipv4Addr::new(192, 0, 2, 2).to_ipv6_mapped(),
        flow_label: 0xabcde,
    };
    let tagged = |ip, tag| (ip, Some(tag));
    let forms = [
        (v4, None),
        (v6, None),
        (grh, None),
        tagged(v4, 0x6123),
        tagged(v6, 0xb456),
        tagged(grh, 0x2789),
    ];
    forms.map(|(ip, vlan)| Envelope {
        source_mac: [2, 0, 0, 0, 0, 1],
        destination_mac: [2, 0, 0, 0, 0, 2],
        vlan,
        ip,
        traffic_class: 0x6a,
        hop_limit: 63,
        source_port: 0xc123,
        udp_checksum: 0,
    })
}

/// The fields that a frame has, by tshark's names.
type Fields = BTreeMap<&'static str, u128>;

const MALFORMED: &str = "_ws.malformed";
const DATA_LEN: &str = "data.len";

fn compare(frame: &Frame, mut theirs: Fields, place: &str) {
    // What a payload means is not our business, but tshark must find it where we do.
    theirs.remove(MALFORMED);
    if let Some(len) = theirs.remove(DATA_LEN) {
        let padded = frame.packet.payload.len().next_multiple_of(4);
        assert_eq!(len, padded as u128, "{place}");
    }
    let ours = fields(frame).into_iter().filter_map(|(name, value)| Some((name, value?)));
    assert_eq!(ours.collect::<Fields>(), theirs, "{place}");
}

fn fields(Frame { envelope, packet }: &Frame) -> Vec<(&'static str, Option<u128>)> {
    fn some(value: impl Into<u128>) -> Option<u128> {
        Some(value.into())
    }
    let Packet { headers, payload } = *packet;
    let (bth, reth, atomic) = (headers.bth, headers.reth, headers.atomic);
    let mac = |bytes: [u8; 6]| some(bytes.iter().fold(0, |mac, &byte| mac << 8 | u64::from(byte)));
    let (v4, v6, grh) = match envelope.ip {
        Ip::V4 { id, dont_fragment, .. } => (Some((id, dont_fragment)), None, None),
        Ip::V6 { flow_label, .. } => (None, Some(flow_label), None),
        Ip::Grh { source, destination, flow_label } => {
            (None, None, Some((source, destination, flow_label)))
        }
    };
    let udp = grh.is_none().then_some(());
    let (source, destination) = (address(envelope.ip.source()), address(envelope.ip.destination()));
    vec![
        ("eth.src", mac(envelope.source_mac)),
        ("eth.dst", mac(envelope.destination_mac)),
        ("vlan.priority", envelope.vlan.and_then(|tag| some(tag >> 13))),
        ("vlan.id", envelope.vlan.and_then(|tag| some(tag & 0xfff))),
        ("ip.src", v4.and(some(source))),
        ("ip.dst", v4.and(some(destination))),
        ("ip.id", v4.and_then(|(id, _)| some(id))),
        ("ip.flags.df", v4.and_then(|(_, dont_fragment)| some(dont_fragment))),
        ("ip.dsfield", v4.and(some(envelope.traffic_class))),
        ("ip.ttl", v4.and(some(envelope.hop_limit))),
        ("ip.checksum.status", v4.and(some(true))),
        ("ipv6.src", v6.and(some(source))),
        ("ipv6.dst", v6.and(some(destination))),
        ("ipv6.flow", v6.and_then(some)),
        ("ipv6.tclass", v6.and(some(envelope.traffic_class))),
        ("ipv6.hlim", v6.and(some(envelope.hop_limit))),
        ("infiniband.grh.sgid", grh.and_then(|(source, ..)| some(source))),
        ("infiniband.grh.dgid", grh.and_then(|(_, destination, _)| some(destination))),
        ("infiniband.grh.flowlabel", grh.and_then(|(.., flow_label)| some(flow_label))),
        ("infiniband.grh.tclass", grh.and(some(envelope.traffic_class))),
        ("infiniband.grh.hoplmt", grh.and(some(envelope.hop_limit))),
        ("udp.srcport", udp.and(some(envelope.source_port))),
        ("udp.dstport", udp.and(some(UDP_PORT))),
        ("infiniband.bth.opcode", some(bth.opcode.0)),
        ("infiniband.bth.se", some(bth.solicited)),
        ("infiniband.bth.m", some(bth.mig_req)),
        ("infiniband.bth.padcnt", some(payload.len().wrapping_neg() as u8 % 4)),
        ("infiniband.bth.p_key", some(bth.pkey)),
        ("infiniband.bth.destqp", some(bth.dest_qp.get())),
        ("infiniband.bth.a", some(bth.ack_req)),
        ("infiniband.bth.psn", some(bth.psn.get())),
        ("infiniband.deth.q_key", headers.deth.and_then(|deth| some(deth.qkey))),
        ("infiniband.deth.srcqp", headers.deth.and_then(|deth| some(deth.source_qp.get()))),
        // tshark files an atomic's address and key under the RETH.
        ("infiniband.reth.va", reth.map(|r| r.addr).or(atomic.map(|a| a.addr)).and_then(some)),
        ("infiniband.reth.r_key", reth.map(|r| r.rkey).or(atomic.map(|a| a.rkey)).and_then(some)),
        ("infiniband.reth.dmalen", reth.and_then(|reth| some(reth.len))),
        ("infiniband.atomiceth.swapdt", atomic.and_then(|atomic| some(atomic.swap_or_add))),
        ("infiniband.atomiceth.cmpdt", atomic.and_then(|atomic| some(atomic.compare))),
        ("infiniband.aeth.syndrome", headers.aeth.and_then(|aeth| some(u8::from(aeth.syndrome)))),
        ("infiniband.aeth.msn", headers.aeth.and_then(|aeth| some(aeth.msn.get()))),
        ("infiniband.atomicacketh.origremdt", headers.atomic_ack.and_then(some)),
        ("infiniband.immdt", headers.immediate.and_then(some)),
        ("infiniband.ieth", headers.ieth.and_then(some)),
    ]
}

fn address(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// What tshark makes of each frame of a capture.
fn tshark(path: &Path) -> Vec<Fields> {
    let packet = sample_packet(Opcode::new(Service::Rc, Operation::Ack));
    let sample = fields(&Frame { envelope: sample_envelopes()[0], packet });
    let names: Vec<_> = sample.iter().map(|(name, _)| *name).chain([MALFORMED, DATA_LEN]).collect();
    let mut command = Command::new("tshark");
    command.args(["-n", "-Tfields", "-Eoccurrence=f", "-oip.check_checksum:TRUE", "-r"]).arg(path);
    let output = command.args(names.iter().map(|name| format!("-e{name}"))).run();
    let frames = output.stdout.lines().map(|line| {
        let present = names.iter().zip(line.split('\t')).filter(|(_, text)| !text.is_empty());
        present.map(|(&name, text)| (name, number(name, text))).collect()
    });
    frames.collect()
}

fn number(name: &str, text: &str) -> u128 {
    let hex = |digits: &str| u128::from_str_radix(&digits.replace(':', ""), 16).ok();
    let value = match (name, text) {
        (MALFORMED, _) | (_, "True") => Some(1),
        (_, "False") => Some(0),
        ("eth.src" | "eth.dst" | "infiniband.immdt" | "infiniband.ieth", _) => hex(text),
        _ if text.starts_with("0x") => hex(&text[2..]),
        _ => text.parse().ok().or_else(|| text.parse().ok().map(address)),
    };
    value.unwrap_or_else(|| panic!("tshark gave {name} as {text:?}"))
}
