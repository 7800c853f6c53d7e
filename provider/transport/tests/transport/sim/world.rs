//! One run: two nodes, their programs and the link between them, in virtual time.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use rfx_transport::{Counter, Reply, Time};

use super::ledger::{Checked, Harm, Ledger, Violation, ensure};
use super::net::Net;
use super::node::Node;
use super::plan::{Fate, Flaw, Plan};
use super::program::Program;
use super::saboteur::{Breach, Saboteur};
use crate::harness::{Answer, Owned, ms};
use crate::peers::Bug;

/// Longer than any plan needs.
const HORIZON: Duration = ms(100_000);
const MAX_STEPS: u32 = 5_000_000;
/// How long a run goes on once it looks finished, to see what stragglers do.
const AFTERMATH: Duration = ms(1000);

/// Arrays are indexed by node, or by the flow that the node sends.
pub struct World<'a> {
    pub plan: &'a Plan,
    pub nodes: [Node; 2],
    pub ledgers: [Ledger<'a>; 2],
    pub net: Net,
    /// How many mishaps there had been when each flow last completed work.
    pub old_mishaps: [u32; 2],
    /// Those that have been taken, and whose completions have yet to be checked.
    pub replies: [VecDeque<Reply>; 2],
    programs: [Program<'a>; 2],
    /// How many of a flow's sends are posted, and for how many the receive is.
    posted: [usize; 2],
    expected: [usize; 2],
    /// The bytes of each node that may still be written.
    writable: [Vec<bool>; 2],
    saboteur: Option<Saboteur>,
    rng: Rng,
    now: Time,
    /// The paths that this run took.
    pub reached: BTreeSet<String>,
    pub trace: Option<Vec<String>>,
}

impl<'a> World<'a> {
    pub fn new(
        plan: &'a Plan,
        memory: &'a [Vec<u8>; 2],
        breach: Option<Breach>,
        mut rng: Rng,
    ) -> Self {
        let mut nodes = [0, 1].map(|i| Node::new(plan, i, memory[i].clone()));
        let mut writable = [0, 1].map(|_| vec![false; plan.memory]);
        for (i, flow) in plan.flows.iter().enumerate() {
            nodes[1 - i].end.configure(|settings| *settings = flow.settings);
            for message in flow.messages.iter().filter(|m| m.flaw != Some(Flaw::WrongKey)) {
                writable[if message.fetches() { i } else { 1 - i }][message.range()].fill(true);
            }
        }
        Self {
            plan,
            saboteur: breach.map(|breach| Saboteur::new(breach, &mut nodes[1].end)),
            nodes,
            ledgers: [0, 1].map(|i| Ledger::new(plan, i, [&memory[i], &memory[1 - i]])),
            net: Net::new(plan.weather, rng.fork()),
            programs: [0, 1].map(|i| Program::new(&plan.flows[i], rng.fork())),
            old_mishaps: [0; 2],
            replies: Default::default(),
            posted: [0; 2],
            expected: [0; 2],
            writable,
            rng,
            now: Time(0),
            reached: BTreeSet::new(),
            trace: None,
        }
    }

    pub fn run(&mut self) -> Checked {
        let result = self.run_to_the_end();
        self.note_counters();
        let harm = result.as_ref().err().map(|violation| violation.harm);
        // No responder can keep rxe from its own faults once the link takes enough ACKs away.
        match (self.nodes[0].bug(), self.net.answers_harmed) {
            (Some(Bug::Hung), 2..) if harm == Some(Harm::Stuck) => self.reach("rxe hung"),
            (Some(Bug::Renumbered), 1..) if harm != Some(Harm::FalseSuccess) => {
                self.reach(format!("rxe renumbered: {harm:?}"));
            }
            (bug, _) => {
                result?;
                ensure!(bug != Some(Bug::Renumbered), Disorder, "rxe renumbered on a good link");
            }
        }
        Ok(())
    }

    fn run_to_the_end(&mut self) -> Checked {
        let mut finished_at = None;
        for _ in 0..MAX_STEPS {
            self.step()?;
            let finished = (0..2).all(|flow| self.is_finished(flow));
            let end = match finished {
                true => *finished_at.get_or_insert(self.now) + AFTERMATH,
                false => Time(0) + HORIZON,
            };
            match self.deadline().filter(|&next| next < end) {
                Some(next) => self.now = self.now.max(next),
                None => {
                    ensure!(finished, Stuck, "work is outstanding for ever");
                    self.note_outcome();
                    return self.check_nothing_was_resent();
                }
            }
        }
        Err(Violation { harm: Harm::Stuck, what: "the run never comes to rest".into() })
    }

    fn is_finished(&self, flow: usize) -> bool {
        self.ledgers[flow].is_complete() || self.nodes[flow].gone || self.retries_for_ever(flow)
    }

    fn deadline(&mut self) -> Option<Time> {
        let nodes = self.nodes.each_mut().map(Node::deadline);
        let of_flow = |i: usize| {
            let messages = &self.plan.flows[i].messages;
            let post = messages.get(self.posted[i]).map(|message| message.post_at);
            let receive = messages.get(self.expected[i]).map(|message| message.receive_at);
            let look = self.programs[i].wake_at.filter(|_| !self.nodes[1 - i].gone);
            [post, receive, look, nodes[i]]
        };
        (0..2).flat_map(of_flow).chain([self.net.deadline()]).flatten().min()
    }

    fn step(&mut self) -> Checked {
        let now = self.now;
        self.nodes.iter_mut().for_each(|node| node.advance(now));
        self.audit()?;
        while let Some((to, frame)) = self.net.deliver(now) {
            match frame {
                Ok(packet) => self.receive(to, &packet),
                Err(error) => self.reach(format!("frame refused: {error:?}")),
            }
            self.audit()?;
        }
        for i in 0..2 {
            self.post(i);
            self.run_program(i)?;
        }
        for i in 0..2 {
            if self.nodes[i].free_at <= now && self.nodes[i].can_transmit() {
                self.nodes[i].free_at = now + self.plan.weather.pace[i];
                self.transmit(i)?;
            }
        }
        self.audit()?;
        self.nodes.iter().for_each(|node| node.end.query_everything());
        (0..2).for_each(|i| self.programs[i].schedule(&self.nodes[1 - i].end));
        Ok(())
    }

    fn post(&mut self, flow: usize) {
        let messages = &self.plan.flows[flow].messages;
        while let Some(m) = messages.get(self.expected[flow]).filter(|m| m.receive_at <= self.now) {
            if m.takes_receive() {
                self.nodes[1 - flow].post_receive(&mut self.rng, self.expected[flow] as u64, m);
            }
            self.expected[flow] += 1;
        }
        while let Some(m) = messages.get(self.posted[flow]).filter(|m| m.post_at <= self.now) {
            let id = self.posted[flow];
            self.nodes[flow].post(&mut self.rng, id as u64, m, id + 1 == messages.len());
            self.posted[flow] += 1;
        }
    }

    fn run_program(&mut self, flow: usize) -> Checked {
        let (program, node) = (&mut self.programs[flow], 1 - flow);
        if self.nodes[node].gone || program.wake_at.is_none_or(|at| at > self.now) {
            return Ok(());
        }
        let fate = program.look(&mut self.nodes[node].end, &mut self.ledgers[flow])?;
        let committed = self.ledgers[flow].committed.iter().rposition(|&committed| committed);
        self.log(|| format!("node {node} looks: committed up to {committed:?}, fate {fate:?}"));
        self.audit()?;
        if fate == Some(Fate::Destroy) {
            self.nodes[node].end.hang_up();
            if let Some(saboteur) = self.saboteur.as_mut().filter(|_| node == 1) {
                saboteur.hung_up = true;
            }
            self.nodes[node].share_failure();
            while self.transmit(node)? {}
        }
        if let Some(fate @ (Fate::Destroy | Fate::Kill)) = fate {
            self.nodes[node].gone = true;
            self.reach(format!("{fate:?}"));
        }
        Ok(())
    }

    fn receive(&mut self, to: usize, packet: &Owned) {
        if let Some(saboteur) = self.saboteur.as_mut().filter(|_| to == 1) {
            saboteur.observe(packet);
        }
        self.nodes[to].receive(packet);
    }

    fn transmit(&mut self, from: usize) -> Checked<bool> {
        let Some(packet) = self.nodes[from].transmit() else { return Ok(false) };
        self.check_understood(from, &packet)?;
        let holding = self.nodes[from].end.qp.undecided() > 0;
        if let Some(answer) = packet.answer().filter(|_| holding) {
            self.note_answer(answer);
        }
        let packet = match self.saboteur.as_mut().filter(|_| from == 1) {
            Some(saboteur) => saboteur.tamper(packet, holding),
            None => Some(packet),
        };
        if let Some(packet) = packet {
            let mishap = self.net.send(self.now, from, &packet, holding);
            let fate = || mishap.map(|mishap| format!("{mishap:?}")).unwrap_or_default();
            self.log(|| format!("node {from} sends {packet} {}", fate()));
        }
        Ok(true)
    }

    /// Checks all that has happened since the last call.
    fn audit(&mut self) -> Checked {
        for i in 0..2 {
            self.audit_stage(i)?;
            let device = &mut self.nodes[i].end.device;
            for range in device.writes.drain(..) {
                let bytes = &mut self.writable[i][range.clone()];
                ensure!(!bytes.contains(&false), WrongBytes, "node {i} overwrote {range:?}");
                bytes.fill(false);
            }
            self.ledgers[1 - i].audit_responder(device)?;
            let window = self.plan.flows[1 - i].settings.window as usize;
            ensure!(self.nodes[i].end.qp.undecided() <= window, Disorder, "too many are undecided");

            self.nodes[i].share_failure();
            while let Some(completion) = self.nodes[i].end.device.sends.pop_front() {
                if self.nodes[i].gone {
                    continue;
                }
                self.log(|| {
                    format!("node {i} completes {}: {:?}", completion.id, completion.status)
                });
                self.check_reason(i, &completion)?;
                self.check_replies(i, &completion)?;
                let ends = [&self.nodes[i].end.device, &self.nodes[1 - i].end.device];
                if self.ledgers[i].on_completion(&completion, ends)? {
                    let (id, status) = (completion.id as usize, completion.status);
                    let justified = self.justifies(i, id, status);
                    ensure!(justified, NeedlessFailure, "message {id} of node {i}: {status:?}");
                    self.reach(format!("{status:?}"));
                }
                self.old_mishaps[i] = self.net.mishaps;
            }
        }
        Ok(())
    }

    /// Checks what node `i` has published. It also changes the bytes under each READ that has
    /// begun there, as a commit on another queue pair would.
    fn audit_stage(&mut self, i: usize) -> Checked {
        while let Some(range) = self.nodes[i].end.device.published.pop() {
            if self.ledgers[1 - i].on_published(range)? {
                self.reach("published on commit");
            }
        }
        while let Some(range) = self.nodes[i].end.device.snapshots.pop() {
            // One that reads an earlier message back leaves that to be checked.
            if self.plan.flows[1 - i].messages.iter().any(|m| m.fetches() && m.range() == range) {
                self.nodes[i].end.device.change(range).fill(0);
                self.reach("changed under a READ");
            }
        }
        Ok(())
    }

    fn log(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:12.3} ms  {}", self.now.0 as f64 / 1e6, line()));
        }
    }

    pub(super) fn reach(&mut self, path: impl AsRef<str>) {
        if !self.reached.contains(path.as_ref()) {
            self.reached.insert(path.as_ref().into());
        }
    }

    fn note_answer(&mut self, answer: Answer) {
        self.reach(match answer {
            Answer::Ack(_) => "ACK while holding",
            Answer::Nak(..) => "NAK while holding",
            Answer::Rnr(_) => "RNR while holding",
            Answer::Result(_) => "result while holding",
        });
    }

    fn note_counters(&mut self) {
        use Counter::{Committed, Duplicate, Expired, OutOfSequence, Rejected, RnrSent};
        for counter in [Committed, Duplicate, Expired, OutOfSequence, Rejected, RnrSent] {
            if self.nodes[1].end.device.counted(counter) > 0 {
                self.reach(format!("{counter:?}"));
            }
        }
    }

    fn note_outcome(&mut self) {
        if self.net.hellos_harmed > 0 {
            self.reach("hello harmed");
        }
        if self.ledgers.iter().any(|ledger| ledger.survived) {
            self.reach("rejected alone");
        }
        if self.ledgers.iter().all(|ledger| ledger.is_complete() && ledger.failure.is_none()) {
            self.reach("all succeeded");
            if self.net.mishaps > 6 {
                self.reach("all succeeded in a storm");
            }
            if !self.plan.flows[1].messages.is_empty() {
                self.reach("all succeeded both ways");
            }
            if self.now > Time(0) + ms(1000) && self.reached.contains("ACK while holding") {
                self.reach("all succeeded after a second");
            }
        }
    }
}
