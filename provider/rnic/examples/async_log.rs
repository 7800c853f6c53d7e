//! A log on tokio: a client's SEND completes once the server's task has appended it.
//!
//! The futures belong to no runtime. The two devices are joined in memory, so this needs no
//! privilege; `Device::open` gives one on a real interface.

#![cfg(not(loom))]

use std::net::SocketAddr;
use std::time::Duration;

use rfx_rnic::{
    Access, CommitMode, ConnectRequest, Connection, Device, Error, QpOptions, Status, Work,
};
use tokio::task::JoinSet;

const CLIENTS: usize = 3;

/// Takes one client's entry, and commits it.
async fn serve(device: Device, request: ConnectRequest) -> Result<String, Error> {
    let (domain, cq) = (device.protection_domain(), device.completion_queue(4)?);
    let inbox = domain.allocate(256, Access::LOCAL_WRITE)?;
    let qp = domain.queue_pair(&QpOptions::new(&cq, &cq))?;
    qp.set_commit_mode(CommitMode::Explicit)?;
    qp.init()?;
    qp.post_receive(0, [inbox.slice(..)])?;
    let connection = request.accept(qp, &[])?;

    let arrival = cq.next_arrival().await;
    let entry = String::from_utf8_lossy(&inbox.to_vec(..arrival.len() as usize)?).into_owned();
    arrival.commit()?;
    connection.closed().await;
    Ok(entry)
}

async fn append(device: Device, server: SocketAddr, entry: String) -> Result<Status, Error> {
    let cq = device.completion_queue(4)?;
    let qp = device.protection_domain().queue_pair(&QpOptions::new(&cq, &cq))?;
    let connection = Connection::open_async(qp, server, &[], Some(Duration::from_secs(30))).await?;
    connection.post(Work::send(entry.as_bytes()))?;
    Ok(cq.next().await?.status)
}

/// Returns the log, and what the clients saw.
async fn run() -> Result<(Vec<String>, Vec<Status>), Error> {
    let (here, there) = Device::pair()?;
    let listener = there.listen((there.port().gids[1].to_canonical(), 0), 16)?;

    let (mut clients, mut servers) = (JoinSet::new(), JoinSet::new());
    for number in 0..CLIENTS {
        clients.spawn(append(here.clone(), listener.local_addr(), format!("entry {number}")));
    }
    for _ in 0..CLIENTS {
        servers.spawn(serve(there.clone(), listener.next().await));
    }
    let log = servers.join_all().await.into_iter().collect::<Result<_, _>>()?;
    Ok((log, clients.join_all().await.into_iter().collect::<Result<_, _>>()?))
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().build().expect("a runtime")
}

fn main() -> Result<(), Error> {
    let (log, statuses) = runtime().block_on(run())?;
    println!("the log holds {log:?}, and the clients saw {statuses:?}");
    Ok(())
}

#[test]
fn every_entry_is_logged_and_succeeds() {
    let (mut log, statuses) = runtime().block_on(run()).unwrap();
    log.sort();
    assert_eq!(log, ["entry 0", "entry 1", "entry 2"]);
    assert_eq!(statuses, [Status::Success; CLIENTS]);
}
