//! While a link is open, all other traffic still reaches the kernel.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use rfx_interop::{Host, IFACE, PATIENCE, Pair, wait_until};
use rfx_link::XdpUse;
use socket2::{Domain, Protocol, Socket, Type};

use super::end::*;

fn udp(host: &Host, address: IpAddr, port: u16) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind((address, port))).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn assert_datagram_arrives(from: &UdpSocket, to: &UdpSocket, len: usize) {
    from.send_to(&vec![7; len], to.local_addr().unwrap()).unwrap();
    assert_eq!(to.recv(&mut [0; 8192]).unwrap(), len);
}

/// A counter from the host's `Udp:` table.
fn udp_counter(host: &Host, name: &str) -> u64 {
    let table = host.enter(|| fs::read_to_string("/proc/thread-self/net/snmp")).unwrap();
    let mut rows = table.lines().filter(|row| row.starts_with("Udp:")).map(|row| row.split(' '));
    let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
    columns.find(|(heading, _)| *heading == name).unwrap().1.parse().unwrap()
}

#[test]
fn arp_and_ping() {
    const ECHO_REQUEST: u8 = 8;
    const ECHO_REPLY: u8 = 0;
    let (Pair { a, b }, _a_link, _b_link) = linked(JUMBO);
    a.sysctl("net/ipv4/ping_group_range", "0 0");
    let socket = a.enter(|| Socket::new(Domain::IPV4, Type::DGRAM, Some(Protocol::ICMPV4)));
    let socket = UdpSocket::from(socket.unwrap());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();

    socket.send_to(&[ECHO_REQUEST, 0, 0, 0, 0, 0, 0, 1], (b.ipv4(), 0)).unwrap();
    let mut reply = [0xff; 8];
    socket.recv(&mut reply).unwrap();
    assert_eq!(reply[0], ECHO_REPLY);
}

#[test]
fn tcp_even_on_the_roce_port() {
    let (Pair { a, b }, _a_link, b_link) = linked(JUMBO);
    for address in b.addresses().map(|address| SocketAddr::new(address, ROCE_PORT)) {
        let listener = b.enter(|| TcpListener::bind(address)).unwrap();
        let mut client = a.enter(|| TcpStream::connect_timeout(&address, PATIENCE)).unwrap();
        client.write_all(&[7; 10_000]).unwrap();
        drop(client);
        let (mut server, _) = listener.accept().unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(server.read_to_end(&mut Vec::new()).unwrap(), 10_000);
    }
    assert_eq!(b_link.rx().receive(&mut |_| {}), Ok(0));
}

#[test]
fn other_udp() {
    let (Pair { a, b }, _a_link, b_link) = linked(JUMBO);
    for (from, to) in a.addresses().into_iter().zip(b.addresses()) {
        assert_datagram_arrives(&udp(&a, from, ROCE_PORT + 2), &udp(&b, to, ROCE_PORT + 1), 100);
    }
    assert_eq!(b_link.rx().receive(&mut |_| {}), Ok(0));
}

#[test]
fn roce_for_another_address() {
    let Pair { a, b } = Pair::new();
    let others: [IpAddr; 2] = ["198.51.100.2", "2001:db8:1::2"].map(|text| text.parse().unwrap());
    b.ip(&format!("address add {} dev lo", others[0]));
    b.ip(&format!("address add {} dev lo nodad", others[1]));
    a.ip(&format!("route add {} via {}", others[1], b.ipv6()));
    // The link must also put up with the port being taken.
    let servers = others.map(|other| udp(&b, other, ROCE_PORT));
    let links = device(&b, XdpUse::Required);

    for (from, server) in a.addresses().into_iter().zip(&servers) {
        assert_datagram_arrives(&udp(&a, from, 0), server, 100);
    }
    assert!(!links.xdp.unwrap().rx().has_frames() && !links.packet.rx().has_frames());
}

#[test]
fn the_roce_port_draws_no_icmp_error_while_any_device_is_open() {
    let Pair { a, b } = Pair::new();
    let (first, second) = (device(&b, XdpUse::Required), device(&b, XdpUse::Never));
    drop(first);
    udp(&a, a.ipv4().into(), 0).send_to(&[7; 3000], (b.ipv4(), ROCE_PORT)).unwrap();
    // A datagram that a socket's filter discards counts as an error.
    wait_until("the kernel has discarded the datagram", || udp_counter(&b, "InErrors") == 1);
    assert_eq!(udp_counter(&b, "NoPorts"), 0);
    assert_eq!(second.packet.rx().receive(&mut |_| {}), Ok(0));

    let sockets = b.enter(|| fs::read_to_string("/proc/thread-self/net/udp6")).unwrap();
    assert!(sockets.contains(&format!(":{ROCE_PORT:04X} ")), "{IFACE} holds no IPv6 port");
}
