//! Carries an XRC target's questions to the process that has the queue, and the answers back.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::Ipv6Addr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use rfx_link::sync::Mutex;
use rfx_link::{Origin, Slot};
use rfx_transport::{Fault, Question, Ticket};
use rfx_wire::Qpn;

use super::XrcName;
use crate::engine::Engine;
use crate::port::gid_of;
use crate::switchboard::Line;
use crate::worker::{Asker, Elsewhere, Lent, QpRef, Xrc};
use crate::{Device, sys};

/// It names the format of the messages too, so that another release's is not misread.
pub(super) const SERVICE: &str = "queues1";

/// Room for any message.
const ROOM: usize = Question::MAX_BYTES as usize + 128;
/// An answer's first byte.
const GRANTED: u8 = 1;
const REFUSED: u8 = 0;

#[derive(Debug)]
pub(super) struct Relay {
    name: XrcName,
    engine: Weak<Engine>,
    /// By the other process's slot. `None` once it is closed.
    couriers: Mutex<Option<BTreeMap<u8, Courier>>>,
    origin: Origin,
}

/// A thread that puts questions to one process, one at a time.
#[derive(Debug)]
struct Courier {
    /// A queue pair has only a few errands here, since it waits for their answers.
    errands: Sender<Errand>,
    connection: Arc<Mutex<Connection>>,
    thread: JoinHandle<()>,
}

#[derive(Debug)]
enum Connection {
    Idle,
    Open(Arc<Line>),
    Closed,
}

struct Errand {
    qp: QpRef,
    message: Vec<u8>,
    ticket: Ticket,
}

impl Relay {
    pub fn new(name: XrcName, engine: Weak<Engine>) -> Self {
        Self { name, engine, couriers: Mutex::new(Some(BTreeMap::new())), origin: Origin::here() }
    }

    /// From now on, every question is refused.
    pub fn close(&self) {
        if self.origin.is_inherited() {
            return;
        }
        let couriers = self.couriers.lock().take();
        for Courier { errands, connection, thread } in
            couriers.into_iter().flat_map(BTreeMap::into_values)
        {
            if let Connection::Open(line) =
                std::mem::replace(&mut *connection.lock(), Connection::Closed)
            {
                line.hang_up();
            }
            drop(errands);
            let _ = thread.join();
        }
    }

    fn send(&self, srq: u32, errand: Errand) -> Option<()> {
        let mut couriers = self.couriers.lock();
        let (couriers, slot) = (couriers.as_mut()?, Slot::of(srq));
        if let Entry::Vacant(place) = couriers.entry(slot) {
            let (errands, inbox) = mpsc::channel();
            let connection = Arc::new(Mutex::new(Connection::Idle));
            let (address, engine, shared) =
                (self.name.of(SERVICE, srq), self.engine.clone(), connection.clone());
            let run = move || run_errands(&inbox, &address, &shared, &engine);
            let thread =
                sys::without_cancellation(|| sys::spawn_without_signals("rfx-xrc", run)).ok()?;
            place.insert(Courier { errands, connection, thread });
        }
        couriers.get(&slot)?.errands.send(errand).ok()
    }
}

impl Elsewhere for Relay {
    fn ask(&self, qp: QpRef, asker: Asker, question: &Question) -> Ticket {
        let ticket = Ticket::default();
        let errand = Errand { qp, message: encode(asker, question), ticket: ticket.clone() };
        if self.send(asker.srq, errand).is_none() {
            let _ = ticket.set(Err(Fault));
        }
        ticket
    }
}

fn run_errands(
    inbox: &Receiver<Errand>,
    address: &str,
    connection: &Mutex<Connection>,
    engine: &Weak<Engine>,
) {
    let mut buffer = vec![0; ROOM];
    for Errand { qp, message, ticket } in inbox {
        let line = put(&mut connection.lock(), address, &message);
        let _ = ticket.set(match line.and_then(|line| line.receive(&mut buffer)) {
            Some([GRANTED, bytes @ ..]) => Ok(bytes.into()),
            _ => Err(Fault),
        });
        if let Some(engine) = engine.upgrade() {
            sys::contain(|| _ = engine.workers.act(qp, |qp, now, env| qp.use_receives(now, env)));
        }
    }
}

/// Sends a question, and returns the line that it took. A line that takes no more was to a process
/// that has left, and another may have the slot by now.
fn put(connection: &mut Connection, address: &str, message: &[u8]) -> Option<Arc<Line>> {
    match connection {
        Connection::Closed => return None,
        Connection::Open(line) if line.send(message).is_ok() => return Some(line.clone()),
        _ => *connection = Connection::Idle,
    }
    let line = Arc::new(Line::dial(address).ok()?);
    *connection = Connection::Open(line.clone());
    line.send(message).ok().map(|()| line)
}

/// Answers another process's questions.
pub(super) fn serve(device: &Device, xrc: &Xrc, line: &Line) {
    // Any will do: an XRC queue's completions are shared among the workers.
    const WORKER: u8 = 0;
    let (mut buffer, mut lent) = (vec![0; ROOM], Lent::default());
    while let Some((asker, question)) = line.receive(&mut buffer).and_then(decode) {
        // The program may exit as soon as it sees the message, which takes this lock. So the answer
        // leaves first.
        device.workers().with(WORKER, |worker| {
            let answer = worker.answer_question((xrc, &mut lent), asker, question);
            let message = answer.map_or(vec![REFUSED], |bytes| [&[GRANTED], &*bytes].concat());
            if line.send(&message).is_err() {
                line.hang_up();
            }
        });
    }
    device.workers().with(WORKER, |worker| worker.recall(lent));
}

fn encode(Asker { srq, qpn, peer_qpn, peer }: Asker, question: &Question) -> Vec<u8> {
    let mut message = [srq, qpn.get(), peer_qpn.get()].map(u32::to_ne_bytes).concat();
    message.extend(gid_of(peer).octets());
    question.encode(&mut message);
    message
}

fn decode(message: &[u8]) -> Option<(Asker, Question)> {
    let (numbers, rest) = message.split_first_chunk::<12>()?;
    let (&peer, question) = rest.split_first_chunk::<16>()?;
    let [srq, qpn, peer_qpn] =
        std::array::from_fn(|at| u32::from_ne_bytes(numbers.as_chunks().0[at]));
    let peer = Ipv6Addr::from(peer).to_canonical();
    let asker = Asker { srq, qpn: Qpn::new(qpn), peer_qpn: Qpn::new(peer_qpn), peer };
    Some((asker, Question::decode(question)?))
}
