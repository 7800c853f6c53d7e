//! Debian's ping-pongs for every service and extension, between two hosts and within one.

use rfx_interop::{Host, Pair, Run};

const PORT: u16 = 18515;

fn bounce(server_host: &Host, client_host: &Host, line: &str) {
    let (program, arguments) = line.split_once(' ').unwrap();
    let [mut server, mut client] = [server_host, client_host].map(|host| {
        let mut command = host.rfx(&[], program);
        command.args(arguments.split(' ')).args(["-n", "50"]);
        command
    });
    let mut server = server.start();
    server.wait_for_port(PORT);
    let client = client.arg(server_host.ipv4().to_string()).run();
    let finished = if program == "ibv_xsrq_pingpong" { "success" } else { "50 iters" };
    for output in [client, server.succeed()] {
        assert!(output.stdout.contains(finished), "{output}");
        assert!(!output.stdout.contains("invalid") && output.stderr.is_empty(), "{output}");
    }
}

/// The server sends to each client through the others' targets in turn.
#[test]
fn xrc_with_several_clients_on_one_host() {
    let Pair { a, b } = Pair::new();
    let pingpong = |host: &Host, arguments: &[&str]| {
        host.rfx(&[], "ibv_xsrq_pingpong").args(["-g", "1", "-n", "50"]).args(arguments).start()
    };
    for clients_host in [&b, &a] {
        let mut server = pingpong(&a, &["-c", "3"]);
        server.wait_for_port(PORT);
        let clients = [(); 3].map(|()| pingpong(clients_host, &["-e", &a.ipv4().to_string()]));
        for output in clients.into_iter().chain([server]).map(|mut it| it.succeed()) {
            assert!(output.stdout.contains("success") && output.stderr.is_empty(), "{output}");
        }
    }
}

macro_rules! pingpongs {
    ($($name:ident: $line:literal,)*) => {$(
        #[test]
        fn $name() {
            let Pair { a, b } = Pair::new();
            bounce(&a, &b, $line);
            bounce(&a, &a, $line);
        }
    )*};
}

pingpongs! {
    ud: "ibv_ud_pingpong -g 1 -c",
    ud_over_ipv6: "ibv_ud_pingpong -g 2 -c -e",
    uc: "ibv_uc_pingpong -g 1 -c -e",
    srq: "ibv_srq_pingpong -g 1 -c -e",
    xrc: "ibv_xsrq_pingpong -g 1 -e",
    built_requests: "ibv_rc_pingpong -g 1 -c -e --new_send",
    // It polls: with events, it takes an empty extended queue for a failure.
    timestamps: "ibv_rc_pingpong -g 1 -c --ts",
    on_demand: "ibv_rc_pingpong -g 1 -c -e --odp --prefetch",
    implicit_on_demand: "ibv_rc_pingpong -g 1 -c -e --odp --iodp",
    device_memory: "ibv_rc_pingpong -g 1 -c -e --dm",
}
