//! Two endpoints on a wire with no delay, which loses what a test tells it to.

use std::time::Duration;

use rfx_transport::{CommitMode, Params};
use rfx_wire::{Features, Headers, Operation};

use super::{Answer, Endpoint, Owned, params};

/// How many bytes each side has. They start out random.
pub const MEMORY: usize = 1 << 17;

/// By custom, `a` asks and `b` answers.
pub struct Pair {
    pub a: Endpoint,
    pub b: Endpoint,
    /// All that was sent, lost or not. `None` keeps no record, and loses nothing.
    pub log: Option<Vec<Owned>>,
    /// Which packets are lost.
    lose: Box<dyn FnMut(&Owned) -> bool>,
}

impl Pair {
    pub fn new() -> Self {
        Self::with(params())
    }

    pub fn with(params: Params) -> Self {
        Self::offering([None; 2], params)
    }

    /// `None` is an end that ignores hellos, and no features one that refuses them.
    pub fn offering(features: [Option<Features>; 2], params: Params) -> Self {
        let [a, b] = [(1, features[0]), (2, features[1])].map(|(seed, features)| {
            let mut endpoint = Endpoint::new(vec![0; MEMORY]);
            fastrand::Rng::with_seed(seed).fill(&mut endpoint.device.memory);
            if let Some(features) = features {
                endpoint.offer(features, fastrand::Rng::with_seed(seed).u32(..));
            }
            endpoint.connect(params);
            endpoint
        });
        Self { a, b, log: Some(Vec::new()), lose: Box::new(|_| false) }
    }

    /// `b` holds its ACKs, and has eight large receives posted.
    pub fn holding(mode: CommitMode) -> Self {
        let mut pair = Self::new();
        pair.b.configure(|settings| settings.mode = mode);
        pair.b.expect(8, MEMORY as u32);
        pair
    }

    /// As [`Self::holding`], and both ends have agreed to reflection.
    pub fn reflecting(mode: CommitMode) -> Self {
        let mut pair = Self::offering([Some(Features::REFLECTION); 2], params());
        pair.b.configure(|settings| settings.mode = mode);
        pair.b.expect(8, MEMORY as u32);
        pair.run();
        pair.log = Some(Vec::new());
        pair
    }

    pub fn lose(&mut self, which: impl FnMut(&Owned) -> bool + 'static) {
        self.lose = Box::new(which);
    }

    pub fn heal(&mut self) {
        self.lose(|_| false);
    }

    /// Loses request packet `number`, the next `times` that it is sent.
    pub fn lose_request(&mut self, number: i32, times: u32) {
        self.lose_some(times, move |packet| packet.answer().is_none() && packet.number() == number);
    }

    pub fn lose_answer(&mut self, answer: Answer, times: u32) {
        self.lose_some(times, move |packet| packet.answer() == Some(answer));
    }

    fn lose_some(&mut self, mut times: u32, which: impl Fn(&Owned) -> bool + 'static) {
        self.lose(move |packet| {
            let lost = times > 0 && which(packet);
            times -= u32::from(lost);
            lost
        });
    }

    /// Exchanges bursts until both sides fall silent. No time passes.
    pub fn run(&mut self) {
        while self.burst(true) | self.burst(false) {}
    }

    /// Carries all that one side has to send, and says whether it had anything.
    pub fn burst(&mut self, from_a: bool) -> bool {
        let (from, to) =
            if from_a { (&mut self.a, &mut self.b) } else { (&mut self.b, &mut self.a) };
        let mut buffer = vec![0; from.qp.params.mtu.bytes() as usize + Headers::MAX_RC_LEN];
        let busy = from.is_busy();
        while let Some(packet) = from.transmit(&mut buffer) {
            assert!(busy, "a packet was sent while nothing was pending");
            let lost =
                self.log.as_mut().is_some_and(|log| (self.lose)(log.push_mut(packet.into())));
            if !lost {
                to.receive(&packet);
            }
        }
        busy
    }

    pub fn wait(&mut self, duration: Duration) {
        let end = self.a.now + duration;
        self.run();
        while self.a.now < end {
            let deadlines = [self.a.deadline(), self.b.deadline()];
            let now = deadlines.into_iter().flatten().fold(end, Ord::min);
            self.a.advance(now);
            self.b.advance(now);
            self.run();
        }
    }

    /// Hands `b` a request from outside `a`, and returns the answers, which `a` does not get.
    pub fn ask(&mut self, request: &Owned) -> Vec<Answer> {
        self.b.receive(&request.packet());
        let mut buffer = [0; 512];
        std::iter::from_fn(|| Owned::from(self.b.transmit(&mut buffer)?).answer()).collect()
    }

    /// Takes the requests out of the log.
    pub fn requests(&mut self) -> Vec<Owned> {
        self.log.as_mut().unwrap().extract_if(.., |packet| packet.answer().is_none()).collect()
    }

    pub fn operations(&mut self) -> Vec<Operation> {
        self.requests().iter().map(Owned::operation).collect()
    }

    pub fn request_numbers(&mut self) -> Vec<i32> {
        self.requests().iter().map(Owned::number).collect()
    }

    /// Takes the responses out of the log.
    pub fn responses(&mut self) -> Vec<Owned> {
        self.log.as_mut().unwrap().extract_if(.., |packet| packet.answer().is_some()).collect()
    }

    pub fn answers(&mut self) -> Vec<Answer> {
        self.responses().iter().filter_map(Owned::answer).collect()
    }

    /// As [`Self::answers`], with each run of repeats as one.
    pub fn distinct_answers(&mut self) -> Vec<Answer> {
        let mut answers = self.answers();
        answers.dedup();
        answers
    }

    /// Whether both sides have the same bytes in a range.
    pub fn agree(&self, addr: usize, len: u32) -> bool {
        let range = addr..addr + len as usize;
        self.a.device.memory[range.clone()] == self.b.device.memory[range]
    }

    /// `b`'s program commits its oldest message, in whichever way its mode has.
    pub fn commit_one(&mut self) {
        match self.b.poll_arrival() {
            Some(arrival) => self.b.commit(arrival.seq).unwrap(),
            None => assert!(self.b.poll_receive().unwrap().held.is_some()),
        }
    }
}
