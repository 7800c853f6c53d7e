//! Several processes on one address: each is given its own frames by the kernel.

use std::process::Command;

use rfx_interop::{Counters, Host, Pair};
use rfx_wire::cm::PortSpace;

use super::udp::{Program, nobody, root};

/// Standard frames all come to port 4791, and datagrams are not sent again.
const STANDARD: &str = "--extensions off";
const DATAGRAMS: &str = "ibv_ud_pingpong -g 1 -c -e -n 200";
const BULK: &str = "ibv_rc_pingpong -g 1 -c -e -s 262144 -n 20";

/// Calls a server on `a` from `b`, and returns the server's counters.
#[track_caller]
fn call(Pair { a, b }: &Pair, (port, server): (u16, Program), flags: &str, line: &str) -> Counters {
    Program::start(nobody(b), flags, &format!("{line} -p {port} {}", a.ipv4())).finish();
    let counters = server.finish();
    assert_eq!(counters["local_rx_frames"], 0, "frames were passed on: {counters:?}");
    counters
}

#[test]
fn frames_find_their_process_whichever_others_have_ended() {
    for seed in 0..4 {
        let (pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        // The roll call goes through `lo`, and without it each process must guess right.
        let has_roll_call = seed > 0;
        pair.a.ip(if has_roll_call { "link set lo up" } else { "link set lo down" });
        let serve = |port| (port, Program::serve(nobody(&pair.a), STANDARD, DATAGRAMS, port));
        let mut servers = Vec::from_iter((7000..7008).map(serve));
        random.shuffle(&mut servers);
        let mut victims = servers.split_off(if has_roll_call { 4 } else { 7 });
        victims.iter_mut().for_each(|(_, victim)| victim.0.signal(libc::SIGKILL));
        drop(victims);
        servers.push(serve(7008));
        for server in servers {
            assert_eq!(
                call(&pair, server, STANDARD, DATAGRAMS)["udp_rx_frames"],
                200,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn processes_that_are_stopped_hold_up_no_other() {
    let pair @ Pair { a, b } = &Pair::new();
    let stopped = |host, port| {
        let mut program = Program::serve(nobody(host), "", DATAGRAMS, port);
        program.0.signal(libc::SIGSTOP);
        program
    };
    let _stopped =
        Vec::from_iter((7001..7005).flat_map(|port| [stopped(a, port), stopped(b, port)]));
    for flags in ["", STANDARD] {
        call(pair, (7000, Program::serve(nobody(a), flags, BULK, 7000)), flags, BULK);
    }
    let rping = |host, role| {
        Program::start(nobody(host), "", &format!("rping -{role} -a {} -C 5 -V", a.ipv4()))
    };
    let mut listener = rping(a, 's');
    listener.0.wait_for_cm_port(PortSpace::Tcp, 7174);
    rping(b, 'c').finish();
    listener.finish();
}

#[test]
fn beside_af_xdp_each_process_has_offload_whoever_it_runs_as_and_whichever_came_first() {
    type User = fn(&Host) -> Command;
    let orders: [[(User, &str); 3]; 3] = [
        [(root, "xdp"), (root, "udp"), (root, "udp")],
        [(root, "xdp"), (nobody, "udp"), (nobody, "udp")],
        [(nobody, "udp"), (root, "xdp"), (root, "packet")],
    ];
    for order in orders {
        let pair = Pair::new();
        let serve = |(port, (user, link)): (_, (User, _))| {
            (link, (port, Program::serve(user(&pair.a), "", BULK, port)))
        };
        for (link, server) in Vec::from_iter((7000..).zip(order).map(serve)) {
            let counters = call(&pair, server, "", BULK);
            let on_own_link = counters[&format!("{link}_tx_frames")];
            assert!(counters["offloaded_frames"] > 1000 && on_own_link > 0, "{link}: {counters:?}");
        }
    }
}
