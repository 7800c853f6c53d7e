//! A device in this process, with one RC queue pair.

use std::net::Ipv6Addr;
use std::sync::mpsc::{Receiver, channel};

use rfx_interop::{Host, IFACE, PATIENCE, wait_until};
use rfx_rnic::{
    Access, Address, Attributes, CompletionQueue, Config, Device, MemoryRegion, PortEvent,
    ProtectionDomain, QpOptions, QpType, QueuePair, State, Status, Work,
};

const LEN: usize = 20_000;

pub struct End<'a> {
    host: &'a Host,
    pub device: Device,
    pub domain: ProtectionDomain,
    pub cq: CompletionQueue,
    pub qp: QueuePair,
    pub memory: MemoryRegion,
    events: Receiver<PortEvent>,
}

impl<'a> End<'a> {
    pub fn open(host: &'a Host, change: impl Fn(&mut Config)) -> Self {
        let mut config = Config::default();
        config.interface = Some(IFACE.into());
        change(&mut config);
        let device = host.enter(|| Device::open(&config)).unwrap();
        let (sender, events) = channel();
        device.on_event(move |_, event| _ = sender.send(event));
        let (domain, cq) = (device.protection_domain(), device.completion_queue(16).unwrap());
        let qp = domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
        let memory = domain.allocate(LEN, Access::all()).unwrap();
        Self { host, device, domain, cq, qp, memory, events }
    }

    /// Two that are connected over IPv4.
    pub fn connected(a: &'a Host, b: &'a Host, change: impl Fn(&mut Config)) -> (Self, Self) {
        let (a, b) = (Self::open(a, &change), Self::open(b, &change));
        a.join(&b, 1);
        (a, b)
    }

    /// Connects the two, each from its GID `index`.
    pub fn join(&self, other: &Self, index: u8) {
        self.connect(other, index, other.gid(index)).unwrap();
        other.connect(self, index, self.gid(index)).unwrap();
    }

    pub fn gid(&self, index: u8) -> Ipv6Addr {
        self.device.port().gids[usize::from(index)]
    }

    /// Its retries last for a second.
    pub fn connect(&self, peer: &Self, index: u8, gid: Ipv6Addr) -> Result<(), rfx_rnic::Error> {
        let (mut rtr, mut rts) = (Attributes::default(), Attributes::default());
        (rtr.state, rtr.address) = (Some(State::Rtr), Some(Address::new(gid, index)));
        (rtr.path_mtu, rtr.dest_qpn) = (Some(self.device.port().active_mtu), Some(peer.qp.qpn()));
        (rtr.rq_psn, rtr.max_dest_rd_atomic, rtr.min_rnr_timer) = (Some(0), Some(1), Some(12));
        (rts.state, rts.sq_psn, rts.max_rd_atomic) = (Some(State::Rts), Some(0), Some(1));
        (rts.timeout, rts.retry_cnt, rts.rnr_retry) = (Some(15), Some(7), Some(7));
        let qp = &self.qp;
        self.host.enter(|| qp.init().and_then(|()| qp.modify(&rtr)).and_then(|()| qp.modify(&rts)))
    }

    /// A UD queue pair with Q_Key 1.
    pub fn datagrams(&self) -> QueuePair {
        let mut options = QpOptions::new(&self.cq, &self.cq);
        options.kind = QpType::Ud;
        let qp = self.domain.queue_pair(&options).unwrap();
        qp.activate(1).unwrap();
        qp
    }

    /// Starts a WRITE of new bytes.
    pub fn post_write(&self, to: &Self) {
        let bytes: Vec<_> = (0..LEN).map(|_| fastrand::u8(..)).collect();
        self.memory.write(0, &bytes).unwrap();
        self.qp.post(Work::write(self.memory.slice(..), to.memory.remote(0))).unwrap();
    }

    /// Waits for it. If it succeeds, the bytes must be there.
    pub fn finish_write(&self, to: &Self) -> Status {
        let status = self.cq.wait(Some(PATIENCE)).unwrap().expect("no completion").status;
        assert!(
            status != Status::Success
                || self.memory.to_vec(..).unwrap() == to.memory.to_vec(..).unwrap()
        );
        status
    }

    pub fn write_to(&self, to: &Self) -> Status {
        self.post_write(to);
        self.finish_write(to)
    }

    /// Skips events up to `wanted`.
    #[track_caller]
    pub fn wait_for(&self, wanted: PortEvent) {
        while self.events.recv_timeout(PATIENCE).expect("the event did not come") != wanted {}
    }

    pub fn warning(&self) -> String {
        loop {
            if let PortEvent::Warning(line) =
                self.events.recv_timeout(PATIENCE).expect("no warning")
            {
                return line;
            }
        }
    }

    #[track_caller]
    pub fn wait_for_count(&self, counter: &str, least: u64) {
        wait_until(counter, || self.device.counters().get(counter).unwrap() >= least);
    }
}
