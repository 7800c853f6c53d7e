//! Connection management against the guest kernel's.

use libtest_mimic::Failed;
use rfx_interop::bed::{Bed, Guest, Ip, Machine};
use rfx_interop::{PATIENCE, Process, Run, wait_until};
use rfx_rnic::{Access, Config, Device, QpOptions, Remote, Status, Work};
use rfx_wire::cm::PortSpace;

const PORT: u16 = 7174;

fn start(machine: &Machine, line: &str) -> Process {
    machine.command(&line.split(' ').collect::<Vec<_>>()).start()
}

pub fn rping_in_both_roles(bed: &Bed, _: &Guest) -> Result<(), Failed> {
    for (ip, rfx_serves) in [(Ip::V4, true), (Ip::V4, false), (Ip::V6, true), (Ip::V6, false)] {
        let (server, client) =
            if rfx_serves { (&bed.rfx, &bed.peer) } else { (&bed.peer, &bed.rfx) };
        let line =
            format!("rping -V -v -C 10 -S 1100 -p {PORT} -a {}", server.address(ip).unwrap());
        let mut serving = start(server, &format!("{line} -s"));
        if rfx_serves {
            serving.wait_for_cm_port(PortSpace::Tcp, PORT);
        } else {
            let ids = || start(server, "/usr/bin/rdma resource show cm_id").succeed().stdout;
            wait_until("the server listens", || ids().contains("LISTEN") || !serving.is_running());
        }
        for output in [start(client, &format!("{line} -c")).succeed(), serving.succeed()] {
            assert!(output.stdout.contains("ping data: rdma-ping-9: "), "{output}");
        }
    }
    Ok(())
}

pub fn each_side_refuses_a_port_that_is_closed(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    let refused = |client: &Machine, server: &Machine| {
        let line = format!("rping -c -p {PORT} -a {}", server.address(Ip::V4).unwrap());
        let output = start(client, &line).wait();
        assert!(output.stderr.contains("RDMA_CM_EVENT_REJECTED, error 8"), "{output}");
    };
    refused(&bed.rfx, &bed.peer);
    let _answers = guest.neighbour().enter(|| Device::open(&Config::default()))?;
    refused(&bed.peer, &bed.rfx);
    Ok(())
}

/// Plays an NVMe target as far as the Connect command, and turns that down.
pub fn nvme_delivers_its_connect_command(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    const SUBSYSTEM: &str = "nqn.2014-08.org.example:rfx";
    const FABRICS: u8 = 0x7f;
    const CONNECT: u8 = 1;
    const HOST_NOT_ALLOWED: u16 = 0x4184;

    let address = guest.neighbour().ipv4();
    let (device, listener) = guest.neighbour().enter(|| {
        let device = Device::open(&Config::default())?;
        device.listen((address, 4420), 1).map(|listener| (device, listener))
    })?;
    let (domain, cq) = (device.protection_domain(), device.completion_queue(4)?);
    let memory = domain.allocate(2048, Access::LOCAL_WRITE)?;
    let qp = domain.queue_pair(&QpOptions::new(&cq, &cq))?;
    qp.init()?;
    qp.post_receive(0, [memory.slice(..1024)])?;
    let complete = || {
        let completion = cq.wait(Some(PATIENCE)).unwrap().expect("a completion");
        assert_eq!(completion.status, Status::Success);
        completion.len
    };

    let options = format!("transport=rdma,traddr={address},trsvcid=4420,nqn={SUBSYSTEM}");
    let line = format!("echo {options} >/dev/nvme-fabrics");
    let mut initiator = bed.peer.command(&["sh", "-c", &line]).start();
    let request = listener.wait(Some(PATIENCE)).ok_or_else(|| initiator.kill())?;
    assert_eq!(request.private_data()[..6], [0, 0, 0, 0, 32, 0], "format 0, queue 0, 32 entries");
    let connection = request.accept(qp, &[0, 0, 32, 0])?;

    assert_eq!(complete(), 64);
    let command = memory.to_vec(..64)?;
    assert_eq!((command[0], command[4]), (FABRICS, CONNECT));
    let addr = u64::from_le_bytes(command[24..32].try_into()?);
    let key = u32::from_le_bytes(command[35..39].try_into()?);
    connection.post(Work::read(memory.slice(1024..), Remote { addr, key }))?;
    complete();
    assert!(memory.to_vec(1024 + 256..)?.starts_with(SUBSYSTEM.as_bytes()));

    let response = [&[0; 12], &command[2..4], &(HOST_NOT_ALLOWED << 1).to_le_bytes()].concat();
    connection.post(Work::send(&response[..]))?;
    assert!(!initiator.wait().status.success());
    assert!(connection.wait_closed(Some(PATIENCE)));
    let log = start(&bed.peer, "dmesg").succeed().stdout;
    assert!(log.contains(&format!("Connect for subsystem {SUBSYSTEM} is not allowed")), "{log}");
    Ok(())
}
