//! Runs the steering program in the kernel, on frames that go nowhere. Needs root.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use rfx_xdp_prog::{Filter, Program, ProgramSlot, ROCE_PORT, SocketMap};

const MAC: [u8; 6] = [0x82, 0xf1, 0xe2, 0xd3, 0xc4, 0xb5];
// Bytes with the top bit set would expose a sign-extended comparison.
const IPV4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 200));
const IPV6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd80, 0x8182, 0, 0xff, 0, 0, 0x9091, 0xa0a1));
const QPNS: RangeInclusive<u32> = 0x9a_0000..=0x9b_ffff;

/// A loaded program whose queue 0 has a socket.
struct Steering {
    program: Program,
    _socket: OwnedFd,
}

impl Steering {
    fn new(addresses: &[IpAddr], vlan: u16) -> Self {
        let sockets = SocketMap::new(1).expect("run as root, or use `make test`");
        let socket = unbound_socket();
        sockets.insert(0, socket.as_fd()).unwrap();
        let filter = Filter { mac: MAC, addresses: addresses.into(), vlan, qpns: QPNS };
        Self { program: Program::load(&filter, &sockets).unwrap(), _socket: socket }
    }

    fn takes(&self, frame: &[u8]) -> bool {
        self.program.redirects(frame).unwrap()
    }

    /// For each byte of `frame`, the bits whose flipping sends it to the kernel.
    fn significant_bits(&self, frame: &[u8]) -> Vec<u8> {
        let matters = |byte: usize, bit: u8| {
            let mut flipped = frame.to_vec();
            flipped[byte] ^= bit;
            !self.takes(&flipped)
        };
        let bits = || (0..8).map(|shift| 1 << shift);
        (0..frame.len()).map(|byte| bits().filter(|&bit| matters(byte, bit)).sum()).collect()
    }
}

fn unbound_socket() -> OwnedFd {
    let entries: libc::c_int = 64;
    // SAFETY: `entries` is readable for the size given, and the descriptor is new and checked.
    unsafe {
        let fd = libc::socket(libc::AF_XDP, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0);
        let value = (&raw const entries).cast();
        assert_eq!(libc::setsockopt(fd, libc::SOL_XDP, libc::XDP_RX_RING, value, 4), 0);
        OwnedFd::from_raw_fd(fd)
    }
}

/// The headers of a RoCEv2 frame, up to the destination QPN.
fn frame(destination: IpAddr, tags: &[u16]) -> Vec<u8> {
    let mut frame = [MAC, [2; 6]].concat();
    for tag in tags {
        frame.extend([0x81, 0x00]);
        frame.extend(tag.to_be_bytes());
    }
    match destination {
        IpAddr::V4(address) => {
            frame.extend([0x08, 0x00, 0x45, 0, 0, 28, 0, 0, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 1]);
            frame.extend(address.octets());
        }
        IpAddr::V6(address) => {
            frame.extend([0x86, 0xdd, 0x60, 0, 0, 0, 0, 8, 17, 64]);
            frame.extend([0xfd; 16]);
            frame.extend(address.octets());
        }
    }
    frame.extend([0xc000, ROCE_PORT, 8, 0].map(u16::to_be_bytes).as_flattened());
    frame.extend([0, *QPNS.start()].map(u32::to_be_bytes).as_flattened());
    frame
}

#[test]
fn exactly_the_identifying_bits_matter() {
    let macs = [[0xff; 6], [0; 6]].concat();
    let tag = [0xff, 0xff, 0x0f, 0xff];
    let ethertype = [0xff, 0xff];
    let ipv4 =
        [&[0xff, 0, 0, 0, 0, 0, 0x3f, 0xff, 0, 0xff, 0, 0][..], &[0; 4], &[0xff; 4]].concat();
    let ipv6 = [&[0xf0, 0, 0, 0, 0, 0, 0xff, 0][..], &[0; 16], &[0xff; 16]].concat();
    let udp = [0, 0, 0xff, 0xff, 0, 0, 0, 0];
    let bth = [0, 0, 0, 0, 0, 0xfe, 0, 0];

    let steering = Steering::new(&[IPV4, IPV6], 0);
    for (address, ip) in [(IPV4, ipv4), (IPV6, ipv6)] {
        let untagged = [&macs[..], &ethertype, &ip, &udp, &bth].concat();
        assert_eq!(steering.significant_bits(&frame(address, &[])), untagged);
        let tagged = [&macs[..], &tag, &ethertype, &ip, &udp, &bth].concat();
        assert_eq!(steering.significant_bits(&frame(address, &[0x6000])), tagged);
    }
}

#[test]
fn roce_v1_is_taken_by_its_gid() {
    let steering = Steering::new(&[IPV4, IPV6], 0);
    let macs = [[0xff; 6], [0; 6]].concat();
    let grh = [&[0xff, 0xff, 0xf0, 0, 0, 0, 0, 0, 0xff, 0][..], &[0; 16], &[0xff; 16]].concat();
    let significant = [macs, grh, vec![0, 0, 0, 0, 0, 0xfe, 0, 0]].concat();
    for gid in [IPV6, "::ffff:192.0.2.200".parse().unwrap()] {
        let mut frame = frame(gid, &[]);
        frame.drain(54..62);
        (frame[12], frame[13], frame[20]) = (0x89, 0x15, 0x1b);
        assert_eq!(steering.significant_bits(&frame), significant);
    }
}

#[test]
fn only_the_devices_queue_pairs_are_taken() {
    let (steering, (first, last)) = (Steering::new(&[IPV4], 0), QPNS.into_inner());
    for qpn in [0, 1, first - 1, first, last, last + 1, 0xff_ffff] {
        let mut frame = frame(IPV4, &[]);
        *frame.last_chunk_mut().unwrap() = qpn.to_be_bytes();
        assert_eq!(steering.takes(&frame), QPNS.contains(&qpn), "QPN {qpn:#x}");
    }
}

#[test]
fn datagrams_pass_so_that_the_firewall_sees_them() {
    let steering = Steering::new(&[IPV4, IPV6], 0);
    for mut frame in [frame(IPV4, &[]), frame(IPV6, &[0])] {
        for opcode in 0..=u8::MAX {
            frame.last_chunk_mut::<8>().unwrap()[0] = opcode;
            assert_eq!(steering.takes(&frame), !(0x60..0x80).contains(&opcode), "{opcode:#x}");
        }
    }
}

#[test]
fn truncated_headers_pass() {
    let steering = Steering::new(&[IPV4, IPV6], 0);
    for whole in [frame(IPV4, &[]), frame(IPV4, &[0]), frame(IPV6, &[]), frame(IPV6, &[0])] {
        // The kernel runs no test on less than an Ethernet header.
        for len in 14..=whole.len() {
            assert_eq!(steering.takes(&whole[..len]), len == whole.len(), "{len} bytes");
        }
    }
}

#[test]
fn only_the_devices_vlan_is_taken() {
    let (plain, vlan_7) = (Steering::new(&[IPV4], 0), Steering::new(&[IPV4], 7));
    let cases: [(&[u16], _); 5] = [
        (&[], (true, false)),
        (&[0xe000], (true, false)),
        (&[0x6007], (false, true)),
        (&[0, 0], (false, false)),
        (&[7, 7], (false, false)),
    ];
    for (tags, expected) in cases {
        let frame = frame(IPV4, tags);
        assert_eq!((plain.takes(&frame), vlan_7.takes(&frame)), expected, "tags {tags:x?}");
    }
}

#[test]
fn any_mix_of_addresses_passes_the_verifier() {
    let many: Vec<IpAddr> = (0..200)
        .flat_map(|n| [IpAddr::from([10, 0, 0, n]), [0xfd00, 0, 0, 0, 0, 0, 0, n.into()].into()])
        .collect();
    for addresses in [&[][..], &[IPV4], &[IPV6], &many] {
        let steering = Steering::new(addresses, 0);
        for address in [IPV4, IPV6].iter().chain(&many) {
            assert_eq!(steering.takes(&frame(*address, &[])), addresses.contains(address));
        }
    }
}

#[test]
fn a_queue_without_a_socket_passes() {
    let filter = Filter { mac: MAC, addresses: vec![IPV4], vlan: 0, qpns: QPNS };
    let program = Program::load(&filter, &SocketMap::new(1).unwrap()).unwrap();
    assert!(!program.redirects(&frame(IPV4, &[])).unwrap());
}

/// mlx5 leaves the first buffer empty at a large MTU. The kernel's test run puts at least 14 bytes there.
#[test]
#[ignore = "needs Linux 6.18"]
fn headers_are_found_beyond_the_first_buffer() {
    let steering = Steering::new(&[IPV4, IPV6], 0);
    for (address, is_ours) in [(IPV4, true), (IPV6, true), ([192, 0, 2, 9].into(), false)] {
        for len in [90, 4154] {
            let mut frame = frame(address, &[]);
            frame.resize(len, 0);
            for first_buffer in 14..90 {
                assert_eq!(
                    steering.program.redirects_in_parts(&frame, first_buffer).unwrap(),
                    is_ours
                );
            }
        }
    }
}

#[test]
fn an_entry_does_what_the_program_in_its_slot_does() {
    let slot = ProgramSlot::new().unwrap();
    let entry = Program::entry(&slot).unwrap();
    let taken = || [IPV4, IPV6].map(|address| entry.redirects(&frame(address, &[])).unwrap());
    assert_eq!(taken(), [false, false]);
    for (address, expected) in [(IPV4, [true, false]), (IPV6, [false, true])] {
        let steering = Steering::new(&[address], 0);
        assert!(steering.program.is_multi_buffer());
        slot.set(&steering.program).unwrap();
        assert_eq!(taken(), expected);
    }
}
