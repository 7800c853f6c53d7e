//! Stock senders in the guest: the replicated log's, and one that feeds a tracked UC transfer.

use std::time::Duration;

use libtest_mimic::Failed;
use rfx_interop::bed::{Bed, Guest};
use rfx_interop::replicated_log::{self as example, Files, Outcomes, PORT};
use rfx_interop::{CProgram, Run, wait_until};
use rfx_rnic::{Access, Config, Device, Endpoint, Mtu, QpOptions, QpType};

pub fn the_log_outlives_its_replicas(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    // The guest may have cached a file of this name, so each run has its own.
    let files = Files::new(&format!("guest-{}", std::process::id()), 700);
    let address = [guest.neighbour().ipv4().to_string(), PORT.to_string()];
    let start_replica =
        || guest.neighbour().rfx(&[], example::replica()).args(&address).arg(&files.log).start();
    let (program, input) = (example::sender(), files.input.to_string_lossy());
    let mut replica = start_replica();
    let mut sender =
        bed.peer.command(&[&program.to_string_lossy(), &address[0], &address[1], &input]).start();
    for _ in 0..3 {
        let printed = sender.stdout().len();
        wait_until("progress", || sender.stdout().len() > printed || !sender.is_running());
        replica.kill();
        let promised = Outcomes::default().and(&sender.stdout()).newest;
        assert!(files.audit() >= promised);
        replica = start_replica();
    }
    let outcomes = Outcomes::default().and(&sender.succeed().stdout);
    files.assert_complete();
    let invalid = (1..=files.lines).filter(|&number| !example::is_valid(number)).count() as u64;
    assert_eq!(
        (outcomes.stored + outcomes.found, outcomes.rejected),
        (files.lines - invalid, invalid)
    );
    Ok(std::fs::remove_dir_all(files.log.parent().unwrap())?)
}

pub fn ordinary_writes_are_tracked(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    const CHUNK: usize = 8192;
    const LEN: usize = 8 * CHUNK - 100;
    let host = guest.neighbour();
    let device = host.enter(|| Device::open(&Config::default()))?;
    let (domain, cq) = (device.protection_domain(), device.completion_queue(1)?);
    let inbox = domain.allocate(LEN, Access::LOCAL_WRITE | Access::BIND)?;
    let mut options = QpOptions::new(&cq, &cq);
    options.kind = QpType::Uc;
    let qp = domain.queue_pair(&options)?;
    let transfer = qp.expect_transfer(inbox.slice(..), CHUNK as u32)?;

    let program = CProgram::new("uc-writer", &["interop-tests/tests/peers/uc_writer.c"]).build();
    let words = [&*program.to_string_lossy(), &host.ipv4().to_string(), &qp.qpn().to_string()];
    let mut writer = bed.peer.command(&words).start();
    let mtu = Mtu::ALL.into_iter().find(|mtu| mtu.bytes() == 1024).unwrap();
    let peer = Endpoint::new(Guest::IPV4.to_ipv6_mapped(), writer.read_line().parse()?, 0, mtu);
    host.enter(|| qp.connect(&peer))?;

    let mut write = |start: usize, end: usize| {
        writer.send_line(&format!("{} {start} {}", transfer.remote().key, end - start));
        assert_eq!(writer.read_line(), "success");
    };
    // All but one packet of chunk 2.
    write(0, 2 * CHUNK + 1024);
    write(2 * CHUNK + 2048, LEN);
    wait_until("only chunk 2 is missing", || transfer.arrived().missing().eq([2]));
    write(2 * CHUNK, 3 * CHUNK);
    assert!(transfer.wait(Duration::from_secs(30)).is_complete());
    assert!(inbox.to_vec(..)?.into_iter().eq((0..LEN).map(|i| 1 + (i % 251) as u8)));
    writer.succeed();
    Ok(())
}
