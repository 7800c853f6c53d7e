//! The `main.rs` of a crate outside the workspace. Without an argument it is a server, which commits
//! one WRITE and rejects the next. With the server's address it is the client.

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use rfx_rnic::{Access, CommitMode, Config, Connection, Device, QpOptions, Remote, Work};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::open(&Config::default())?;
    let (domain, cq) = (device.protection_domain(), device.completion_queue(16)?);
    let qp = domain.queue_pair(&QpOptions::new(&cq, &cq))?;

    if let Some(server) = std::env::args().nth(1) {
        let connection = Connection::open(qp, server.parse::<SocketAddr>()?, &[], PATIENCE)?;
        let addr = u64::from_be_bytes(connection.private_data()[..8].try_into()?);
        let key = u32::from_be_bytes(connection.private_data()[8..12].try_into()?);
        for record in [b"good", b"evil"] {
            connection.post(Work::write(record, Remote { addr, key }))?;
            println!("{:?}", cq.wait(PATIENCE)?.ok_or("no completion")?.status);
        }
        return Ok(());
    }

    let inbox = domain.allocate(4, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    let Remote { addr, key } = inbox.remote(0);
    let listener = device.listen((Ipv4Addr::UNSPECIFIED, 0), 1)?;
    println!("{}", listener.local_addr().port());
    qp.set_commit_mode(CommitMode::Explicit)?;
    let request = listener.wait(PATIENCE).ok_or("no request")?;
    let connection = request.accept(qp, &[&addr.to_be_bytes()[..], &key.to_be_bytes()].concat())?;
    for _ in 0..2 {
        let arrival = cq.wait_arrival(PATIENCE).ok_or("no arrival")?;
        if arrival.to_vec()? == b"good" { arrival.commit()? } else { arrival.reject(0)? }
    }
    connection.wait_closed(PATIENCE).then_some(()).ok_or("the client never left".into())
}
