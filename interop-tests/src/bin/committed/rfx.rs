//! The service on the message API.

use std::net::SocketAddr;
use std::time::Duration;

use rfx_rnic::message::{Message, Outcome, Receiver, Sender, Verdict};
use rfx_rnic::{Config, Device};

use crate::{Disk, GROUP, Result};

pub async fn serve(address: SocketAddr, mut disk: Disk) -> Result<()> {
    let receiver = Receiver::bind(&Device::open(&Config::from_env()?)?, address)?;
    println!("listening");
    loop {
        let group = receiver.recv_many(GROUP).await?;
        let positions = Vec::from_iter(group.iter().map(|message| disk.append(message)));
        disk.sync().await?;
        let verdicts = positions.into_iter().map(|it| Verdict::Commit(it.to_be_bytes().into()));
        Message::decide_all(group.into_iter().zip(verdicts))?;
    }
}

pub fn connect(address: SocketAddr) -> Result<impl AsyncFn(Vec<u8>) -> Result<u64>> {
    let sender = Sender::new(&Device::open(&Config::from_env()?)?, address)?;
    Ok(async move |bytes: Vec<u8>| match sender.send(bytes, Duration::from_secs(30)).await? {
        Outcome::Committed(reply) => Ok(u64::from_be_bytes(reply[..].try_into()?)),
        other => Err(format!("{other:?}").into()),
    })
}
