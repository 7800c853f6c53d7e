//! Peers that are stopped, that end, or whose host vanishes.

mod ended;
mod stopped;

use rfx_interop::{CProgram, Host, IFACE, PATIENCE, Pair, Process, Run, wait_until};
use rfx_rnic::{
    Access, CompletionQueue, Config, Connection, Device, MemoryRegion, QpOptions, Remote, Status,
};

const PORT: u16 = 7174;
const LEN: usize = 1 << 20;

/// A device in this process, and the connections that `absentee.c` has made to it.
struct Scene {
    peer: Process,
    connections: Vec<Connection>,
    cq: CompletionQueue,
    memory: MemoryRegion,
    remote: Remote,
}

impl Scene {
    /// `flags` are the peer's, for `rfx run`.
    fn new([here, there]: [&Host; 2], flags: &[&str], count: usize) -> Self {
        let source = ["interop-tests/tests/absence/absentee.c"];
        let program = CProgram::new("absentee", &source).flag("-lrdmacm").build();
        let mut config = Config::default();
        config.interface = Some(IFACE.into());
        let device = here.enter(|| Device::open(&config)).unwrap();
        let listener = here.enter(|| device.listen((here.ipv4(), PORT), 16)).unwrap();
        let (domain, cq) = (device.protection_domain(), device.completion_queue(16).unwrap());
        let mut command = there.rfx(flags, program);
        command.env("RFX_HOLD_LIMIT_MS", "3000");
        let mut peer = command.args([here.ipv4().to_string(), count.to_string()]).start();

        let mut remote = Remote { addr: 0, key: 0 };
        let accept = |_| {
            let request = listener.wait(Some(PATIENCE)).ok_or_else(|| peer.kill()).unwrap();
            let word =
                |index: usize| u64::from_ne_bytes(request.private_data().as_chunks().0[index]);
            remote = Remote { addr: word(0), key: word(1) as u32 };
            request.accept(domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap(), &[]).unwrap()
        };
        let connections = here.enter(|| Vec::from_iter((0..count).map(accept)));
        peer.wait_for_line("ready");
        connections.iter().for_each(|it| it.wait_established(Some(PATIENCE)).unwrap());
        let memory = domain.allocate(2 * LEN, Access::LOCAL_WRITE).unwrap();
        Self { peer, connections, cq, memory, remote }
    }

    /// Stops the peer, once its first connection has agreed on its extensions.
    fn stop_peer(&mut self) {
        wait_until("the ends agree", || self.connections[0].extensions().is_some());
        self.peer.signal(libc::SIGSTOP);
        let tasks = format!("/proc/{}/task", self.peer.id());
        wait_until("the peer is stopped", || {
            let states = std::fs::read_dir(&tasks).unwrap().flatten();
            let mut states = states.flat_map(|it| std::fs::read_to_string(it.path().join("stat")));
            states.all(|state| state.contains(") T "))
        });
    }

    fn status(&self) -> Status {
        self.cq.wait(Some(PATIENCE)).unwrap().expect("no completion").status
    }

    #[track_caller]
    fn assert_all_close(&self) {
        assert!(self.connections.iter().all(|it| it.wait_closed(Some(PATIENCE))));
    }
}

/// Runs `test` with this process's host and the peer's: first two, then one and the same.
fn in_both_places(test: impl Fn([&Host; 2])) {
    let Pair { a, b } = Pair::new();
    test([&a, &b]);
    test([&a, &a]);
}

fn filter_input(host: &Host, rule: &str) {
    let table =
        format!("table inet t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}");
    host.command("nft").arg(table).run();
}
