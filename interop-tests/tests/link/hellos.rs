//! A hello reaches only the device that has its addressee, though it is sent to QP1.

use rfx_interop::{Host, Pair};
use rfx_link::{Link, Links, XdpUse};
use rfx_wire::{Envelope, Hello, HelloKind, Ip, Packet, Qpn};

use super::end::*;

/// Where the management datagram starts, counted back from the end of its frame.
const FROM_END: usize = 256 + 4;

/// One of each kind in each framing, whose addressee is on `device` and whose other end is `other`.
fn hellos(host: &Host, device: &Links, other: u32) -> Vec<Vec<u8>> {
    let (own, other) = (Qpn::new(device.slot.id(7)), Qpn::new(other));
    let kinds = [
        (HelloKind::Ask, other, own),
        (HelloKind::Answer, other, own),
        (HelloKind::Refusal, own, other),
    ];
    let mut frames = Vec::new();
    for envelope in envelopes(host) {
        for (kind, from, to) in kinds {
            let mut frame = vec![0; 512];
            let len = hello(kind, from, to).emit(&mut frame[envelope.packet_offset()..]);
            let len = envelope.seal(&mut frame, len);
            frames.push(frame[..len].to_vec());
        }
    }
    frames
}

/// Parsed from bytes, so that only the fields that steering reads are named here.
fn hello(kind: HelloKind, from: Qpn, to: Qpn) -> Hello {
    let mut packet = [1; 20 + 256];
    packet[..24].copy_from_slice(&[
        0x64, 0, 0xff, 0xff, 0, 0, 0, 1, 0, 0, 0, 0, 0x80, 1, 0, 0, 0, 0, 0, 1, 1, 0x4e, 1, 1,
    ]);
    packet[36..38].copy_from_slice(&[0, 0x10]);
    packet[57..60].copy_from_slice(&[2, 0x72, 0x66]);
    let template = Hello::from_packet(&Packet::parse(&packet).unwrap()).unwrap();
    Hello { kind, from, to, ..template }
}

/// For `host`, in IPv4, IPv6 and RoCEv1.
fn envelopes(host: &Host) -> [Envelope; 3] {
    let (source, destination) = ("2001:db8::99".parse().unwrap(), host.ipv6());
    let ips = [
        Ip::V4 {
            source: [192, 0, 2, 99].into(),
            destination: host.ipv4(),
            id: 0,
            dont_fragment: true,
        },
        Ip::V6 { source, destination, flow_label: 0 },
        Ip::Grh { source, destination, flow_label: 0 },
    ];
    ips.map(|ip| Envelope {
        source_mac: [2; 6],
        destination_mac: host.mac(),
        vlan: None,
        ip,
        traffic_class: 0,
        hop_limit: 64,
        source_port: 0xc000,
        udp_checksum: 0,
    })
}

/// Each device's hellos name the next device's slot as their other end.
fn hellos_for_each(host: &Host, devices: &[Links; 3]) -> [Vec<Vec<u8>>; 3] {
    std::array::from_fn(|index| hellos(host, &devices[index], devices[(index + 1) % 3].slot.id(9)))
}

/// Asserts that `link` gets `frames`, and has no more.
#[track_caller]
fn assert_gets(link: &Link, frames: &[Vec<u8>]) {
    assert!(receive(link, frames.len()) == frames, "{link:?}");
}

#[test]
fn from_the_wire() {
    let Pair { a, b } = Pair::new();
    let peer = open(&a);
    let devices = [(); 3].map(|()| next_device(&b));
    let (own, last) = (hellos_for_each(&b, &devices), frames_for_all(&b));
    send(&peer, &[own.concat(), last.clone()].concat());

    assert_gets(&devices[0].packet, &last);
    assert_gets(devices[0].xdp.as_ref().unwrap(), &own[0]);
    for (device, own) in devices.iter().zip(own).skip(1) {
        assert_gets(&device.packet, &[own, last.clone()].concat());
    }
}

#[test]
fn from_this_host() {
    let Pair { a, b: _b } = Pair::new();
    a.enter(|| {
        let devices = [(); 3].map(|()| device_here(XdpUse::Never).unwrap());
        let (own, last) = (hellos_for_each(&a, &devices), frames_for_all(&a));
        send(&devices[0].local, &[own.concat(), last.clone()].concat());
        for (device, own) in devices.iter().zip(own) {
            assert_gets(&device.local, &[own, last.clone()].concat());
        }
    });
}

#[test]
fn what_only_resembles_a_hello_reaches_every_device() {
    let Pair { a, b } = Pair::new();
    let peer = open(&a);
    let devices = [(); 2].map(|()| next_device(&b));
    let mut frames = Vec::new();
    for hello in hellos(&b, &devices[0], 2) {
        let mad = hello.len() - FROM_END;
        // The base version, class, method, attribute and OUI.
        for byte in [0, 1, 3, 16, 17, 37, 38, 39] {
            frames.push(hello.clone());
            frames.last_mut().unwrap()[mad + byte] ^= 4;
        }
        frames.extend([0, 47].map(|len| hello[..mad + len].to_vec()));
    }
    send(&peer, &frames);
    devices.iter().for_each(|device| assert_gets(&device.packet, &frames));
}
