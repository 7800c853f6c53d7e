//! The host's input rules, which decide on all that a program did not ask for.

use std::net::Ipv6Addr;

use rfx_interop::{Host, PATIENCE, Pair, Run, wait_until};
use rfx_rnic::cm::{Channel, Id, Offer, PortSpace, Service};
use rfx_rnic::{Address, AddressHandle, LinkChoice, QpOptions, QpType, QueuePair, Status, Work};

use crate::end::End;
use crate::net::{rfx, rping};

const LINKS: [LinkChoice; 2] = [LinkChoice::Xdp, LinkChoice::Packet];
const OPEN: &str = "udp dport 4791 accept";
const REFUSED: &str = "dropped_by_firewall";

/// Has `host` drop all input but what `rules` accept, and ICMPv6, which finds its neighbours.
fn accept_only(host: &Host, rules: &str) {
    let chain = "type filter hook input priority 0; policy drop; meta l4proto ipv6-icmp accept";
    let ruleset = format!("flush ruleset; table inet t {{ chain c {{ {chain}\n{rules}\n}}\n}}");
    host.command("nft").arg(ruleset).run();
}

/// A device with a UD queue pair.
struct Station<'a> {
    host: &'a Host,
    end: End<'a>,
    qp: QueuePair,
}

impl<'a> Station<'a> {
    fn open(host: &'a Host, link: LinkChoice) -> Self {
        Self::of(host, End::open(host, |config| config.link = link))
    }

    fn of(host: &'a Host, end: End<'a>) -> Self {
        let qp = end.datagrams();
        (0..4).for_each(|id| qp.post_receive(id, [end.memory.slice(..)]).unwrap());
        Self { host, end, qp }
    }

    fn handle(&self, gid: Ipv6Addr, index: u8) -> AddressHandle {
        let domain = &self.end.domain;
        self.host.enter(|| domain.address_handle(&Address::new(gid, index))).unwrap()
    }

    fn post(&self, handle: &AddressHandle, qpn: u32, bytes: &[u8]) {
        let work = Work::send(bytes).signaled(false);
        self.qp.post_batch(|batch| batch.post_datagram(work, handle, qpn, 1)).unwrap();
    }

    /// Sends between the two devices' GIDs at `index`.
    fn send(&self, to: &Self, index: u8, bytes: &[u8]) {
        self.post(&self.handle(to.end.gid(index), index), to.qp.qpn(), bytes);
    }

    /// The next datagram must be `bytes`, and the only one.
    #[track_caller]
    fn receives(&self, bytes: &[u8]) {
        let completion = self.end.cq.wait(Some(PATIENCE)).unwrap().expect("no datagram");
        assert_eq!(completion.status, Status::Success);
        assert_eq!(self.end.memory.to_vec(40..40 + bytes.len()).unwrap(), bytes);
        self.receives_nothing();
        self.qp.post_receive(0, [self.end.memory.slice(..)]).unwrap();
    }

    /// Waits until `counter` shows that so many frames were turned away.
    #[track_caller]
    fn turns_away(&self, counter: &str, total: u64) {
        self.end.wait_for_count(counter, total);
        self.receives_nothing();
    }

    #[track_caller]
    fn receives_nothing(&self) {
        assert!(self.end.cq.wait(Some(Default::default())).unwrap().is_none());
    }
}

#[test]
fn each_datagram_is_judged_by_the_rules_of_its_moment() {
    let Pair { a, b } = Pair::new();
    for link in LINKS {
        let (guarded, sender) = (Station::open(&a, link), Station::open(&b, link));
        accept_only(&a, "");
        (0..3).for_each(|index| sender.send(&guarded, index, b"shut"));
        guarded.turns_away(REFUSED, 3);

        accept_only(&a, OPEN);
        for index in 0..3 {
            sender.send(&guarded, index, &[index; 32]);
            guarded.receives(&[index; 32]);
            // An answer does not free the sender from the rules.
            guarded.send(&sender, index, b"answer");
            sender.receives(b"answer");
        }

        accept_only(&a, "ip saddr 192.0.2.77 accept; ip6 saddr 2001:db8::2 accept");
        (0..3).for_each(|index| sender.send(&guarded, index, &[index]));
        guarded.receives(&[2]);
        guarded.turns_away(REFUSED, 5);
        assert_eq!(guarded.end.device.counters().get("firewall_accepted_frames"), Some(4));
    }
}

#[test]
fn a_burst_of_long_datagrams_gets_in_whole_and_in_order() {
    const BURST: u32 = 1500;
    let Pair { a, b } = Pair::new();
    accept_only(&a, OPEN);
    for (link, index) in LINKS.into_iter().zip([1, 2]) {
        let (guarded, sender) = (Station::open(&a, link), Station::open(&b, link));
        let cq = guarded.end.device.completion_queue(BURST).unwrap();
        let mut options = QpOptions::new(&cq, &cq);
        (options.kind, options.max_receives) = (QpType::Ud, BURST);
        let qp = guarded.end.domain.queue_pair(&options).unwrap();
        qp.activate(1).unwrap();
        (0..BURST).for_each(|_| qp.post_receive(0, [guarded.end.memory.slice(..)]).unwrap());

        let handle = sender.handle(guarded.end.gid(index), index);
        for number in 0..BURST {
            let work = Work::send_with_immediate(sender.end.memory.slice(..1024), number);
            sender.qp.post_batch(|batch| batch.post_datagram(work, &handle, qp.qpn(), 1)).unwrap();
            sender.end.cq.wait(Some(PATIENCE)).unwrap().expect("the datagram did not leave");
        }
        for number in 0..BURST {
            let completion = cq.wait(Some(PATIENCE)).unwrap().expect("a datagram is lost");
            assert_eq!(completion.immediate, Some(number));
        }
    }
}

#[test]
fn multicast_needs_the_rules_consent_in_every_process() {
    let Pair { a, b } = Pair::new();
    let members = LINKS.map(|link| Station::open(&a, link));
    let sender = Station::open(&b, LinkChoice::Packet);
    for (index, group) in [(1, "::ffff:239.1.2.3"), (2, "ff0e::1234")] {
        let group = group.parse().unwrap();
        for Station { qp, .. } in &members {
            a.enter(|| qp.attach(group)).unwrap();
        }
        let handle = sender.handle(group, index);
        accept_only(&a, "");
        sender.post(&handle, AddressHandle::MULTICAST_QPN, b"shut");
        members.iter().for_each(|member| member.turns_away(REFUSED, index.into()));
        accept_only(&a, OPEN);
        sender.post(&handle, AddressHandle::MULTICAST_QPN, b"open");
        members.iter().for_each(|member| member.receives(b"open"));
    }
}

#[test]
fn a_request_that_the_rules_refuse_is_neither_shown_nor_answered() {
    let Pair { a, b } = Pair::new();
    let services = [(PortSpace::Tcp, Service::Rc), (PortSpace::Udp, Service::Ud)];
    for (link, address) in LINKS.into_iter().flat_map(|link| a.addresses().map(|to| (link, to))) {
        let [server, client] = [&a, &b].map(|host| End::open(host, |config| config.link = link));
        let [server_device, client_device] = [&server.device, &client.device];
        accept_only(&a, "");
        let (requests, answers) = (Channel::default(), Channel::default());
        let mut ids = Vec::new();
        for (space, service) in services {
            let listener = Id::new(server_device, &requests, space, service);
            a.enter(|| listener.bind((address, 7174).into()).and_then(|_| listener.listen(1)))
                .unwrap();
            ids.push(listener);
            // Nobody listens on the second port, which an answer would give away.
            for port in [7174, 7175] {
                let id = Id::new(client_device, &answers, space, service);
                b.enter(|| id.resolve_address(None, (address, port).into(), PATIENCE)).unwrap();
                wait_until("the address is resolved", || answers.take().is_some());
                id.resolve_route().unwrap();
                wait_until("the route is resolved", || answers.take().is_some());
                id.connect(&Offer::default(), None).unwrap();
                ids.push(id);
            }
        }
        server.wait_for_count(REFUSED, 4);
        assert!(requests.take().is_none() && answers.take().is_none());

        // The clients are still trying.
        accept_only(&a, OPEN);
        let mut events = Vec::new();
        wait_until("two requests are shown and two are refused", || {
            events.extend(requests.take().into_iter().chain(answers.take()));
            events.len() == 4
        });
    }
}

#[test]
fn a_client_that_accepts_nothing_still_connects_out() {
    let Pair { a, b } = Pair::new();
    accept_only(&a, OPEN);
    accept_only(&b, "");
    for (link, address) in ["xdp", "packet"].into_iter().zip(a.addresses()) {
        let (flags, address) = (&["--link", link][..], address.to_string());
        rping((&a, flags), (&b, flags), &address, &address);

        let mut server = rfx(&a, flags, &format!("udaddy -C 10 -b {address}")).start();
        server.wait_for_cm_port(PortSpace::Udp, 7174);
        let refused = rfx(&b, flags, &format!("rping -c -a {address}")).start().wait();
        assert!(refused.stderr.contains("RDMA_CM_EVENT_REJECTED"), "{refused}");
        let client = rfx(&b, flags, &format!("udaddy -C 10 -s {address}")).run();
        assert!(client.stdout.contains("data transfers complete"), "{client}");
        server.succeed();
    }
}

#[test]
fn datagrams_come_back_only_from_a_host_that_the_program_turned_to() {
    let Pair { a, b } = Pair::new();
    accept_only(&a, "");
    for link in LINKS {
        let (client, server) = (Station::open(&a, link), Station::open(&b, link));
        // Servers make these too, before they have heard anything.
        let _handle = client.handle(server.end.gid(2), 2);
        client.send(&server, 1, b"question");
        server.receives(b"question");
        server.send(&client, 1, b"answer");
        client.receives(b"answer");
        server.send(&client, 2, b"unasked");
        client.turns_away(REFUSED, 1);
    }
}

#[test]
fn connected_traffic_stays_on_its_link() {
    let Pair { a, b } = Pair::new();
    [&a, &b].into_iter().for_each(|host| accept_only(host, ""));
    for (link, counter) in LINKS.into_iter().zip(["xdp_rx_frames", "packet_rx_frames"]) {
        let (near, far) = End::connected(&a, &b, |config| config.link = link);
        assert_eq!(near.write_to(&far), Status::Success);
        far.wait_for_count(counter, 14);
        let counters = far.device.counters();
        assert_eq!([REFUSED, "firewall_accepted_frames"].map(|it| counters.get(it)), [Some(0); 2]);
    }
}

#[test]
fn roce_v1_which_no_rule_sees_comes_only_from_a_host_that_was_named() {
    let Pair { a, b } = Pair::new();
    let sender = Station::open(&b, LinkChoice::Packet);
    for link in LINKS {
        let guarded = Station::open(&a, link);
        sender.send(&guarded, 33, b"unasked");
        guarded.turns_away("dropped_not_allowed", 1);
        let _handle = guarded.handle(sender.end.gid(33), 33);
        sender.send(&guarded, 33, b"asked");
        guarded.receives(b"asked");
    }
    let end = End::open(&a, |config| config.allowed_peers = vec!["192.0.2.2".parse().unwrap()]);
    let listed = Station::of(&a, end);
    sender.send(&listed, 33, b"listed");
    listed.receives(b"listed");
}
