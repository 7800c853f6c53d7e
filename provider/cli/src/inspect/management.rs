//! What goes to QP1: the connection manager's messages, and the hellos of rfx devices.

use std::collections::HashMap;

use rfx_wire::cm::{Datagram, Message, PortSpace, Req, reason};
use rfx_wire::{Features, Hello, HelloKind, Packet, Service};

use super::legacy;
use super::report::{Event, Pairing};
use super::table::{Key, Table};

const MAX_REQUESTS: usize = 4096;

#[derive(Debug, Default)]
pub struct Management {
    /// The REQs that await their answer, by their way and communication ID.
    requests: HashMap<(Key, u32), Req>,
}

impl Management {
    pub fn read(&mut self, table: &mut Table, key: Key, packet: &Packet) -> Option<Event> {
        match Hello::from_packet(packet) {
            Some(mut hello) => {
                hello.features |=
                    if legacy::is_offered(packet) { Features::DELIVERY } else { Features::empty() };
                Some(greet(table, key, &hello))
            }
            None => Some(self.explain(table, key, Datagram::from_packet(packet).ok()?.message)),
        }
    }

    fn explain(&mut self, table: &mut Table, key: Key, message: Message) -> Event {
        let service = |id| match PortSpace::of_service(id) {
            Some((_, port)) => format!("port {port}"),
            None => format!("service {id:#x}"),
        };
        let (name, detail) = match message {
            Message::Req(req) => {
                if self.requests.len() == MAX_REQUESTS {
                    self.requests.clear();
                }
                self.requests.insert((key, req.local_id), req);
                let Req { qpn, retry_count, rnr_retry, ack_timeout, .. } = req;
                let mtu = req.path_mtu().map_or(0, |mtu| mtu.bytes());
                let terms = format!(
                    "retry_cnt {retry_count}, rnr_retry {rnr_retry}, timeout {ack_timeout}"
                );
                (
                    "REQ",
                    format!("QP {qpn} asks for {}: path MTU {mtu}, {terms}", service(req.service)),
                )
            }
            Message::Rep(rep) => {
                let req = self.requests.remove(&(key.back(key.qpn), rep.remote_id));
                let qpn =
                    rep.queue_pair(req.and_then(|req| req.transport()).unwrap_or(Service::Rc));
                if let Some(req) = req {
                    // The same numbers may have served an earlier connection.
                    let to_requester = Key { qpn: req.qpn, ..key };
                    for key in [to_requester, key.back(qpn)] {
                        let unused =
                            table.find(key).filter(|&lane| table.lanes[lane].vantage.is_none());
                        let lane = unused.unwrap_or_else(|| table.add(key));
                        table.lanes[lane].flow.counts.path_mtu =
                            req.path_mtu().map(|mtu| mtu.bytes());
                    }
                    table.join(to_requester, qpn, Pairing::Cm);
                }
                ("REP", format!("QP {qpn} accepts"))
            }
            Message::Rej(rej) => {
                let why = match rej.reason {
                    reason::TIMEOUT => ": it timed out",
                    reason::INVALID_SERVICE_ID => ": nothing listens on that port",
                    reason::STALE_CONNECTION => ": a stale connection has that queue pair",
                    reason::INVALID_MTU => ": the path MTU is too large",
                    reason::CONSUMER => ": the program refused",
                    _ => "",
                };
                ("REJ", format!("reason {}{why}", rej.reason))
            }
            Message::Mra(_) => ("MRA", "the answer will take a while".into()),
            Message::Rtu(_) => ("RTU", "connected".into()),
            Message::Dreq(dreq) => ("DREQ", format!("asks QP {} to disconnect", dreq.remote_qpn)),
            Message::Drep(_) => ("DREP", "disconnected".into()),
            Message::SidrReq(req) => ("SIDR_REQ", format!("asks who has {}", service(req.service))),
            Message::SidrRep(rep) => ("SIDR_REP", format!("QP {}, status {}", rep.qpn, rep.status)),
        };
        Event::Cm { message: name, detail }
    }
}

fn greet(table: &mut Table, key: Key, hello: &Hello) -> Event {
    let lane =
        table.join(Key { qpn: hello.addressee(), ..key }, hello.correspondent(), Pairing::Hello);
    let (kind, extensions) = match hello.kind {
        HelloKind::Ask => ("ask", hello.features.to_string()),
        HelloKind::Answer => ("answer", hello.features.to_string()),
        HelloKind::Refusal => ("refusal", "off".into()),
    };
    table.lanes[lane].flow.counts.extensions = Some(extensions.clone());
    let commit = ["off", "polled", "explicit"].get(usize::from(hello.mode));
    let commit = commit.copied().filter(|_| hello.kind != HelloKind::Refusal);
    Event::Hello { kind, qpn: hello.correspondent().get(), extensions, commit }
}
