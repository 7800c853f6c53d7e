//! A key-value store on three replicas, with a quorum, group fsync and recovery.
//!
//! ```sh
//! cargo run --example replicated_kv                           # a tour, all on this host
//! cargo run --example replicated_kv -- PORT FILE INTERFACE... # one replica
//! ```

mod client;
mod log;
mod replica;
mod request;

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rfx_rnic::{Config, Device};

use self::client::{Client, Decision};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => {
            let folder = tempfile::tempdir()?;
            tokio::runtime::Builder::new_current_thread().build()?.block_on(tour(folder.path()))
        }
        [port, file, interfaces @ ..] if !interfaces.is_empty() => {
            let devices: Vec<_> =
                interfaces.iter().map(|name| open(name)).collect::<Result<_>>()?;
            replica::serve(&devices, port.parse()?, file.as_ref())
        }
        _ => Err("usage: replicated_kv [PORT FILE INTERFACE...]".into()),
    }
}

fn open(interface: &str) -> Result<Device> {
    let mut config = Config::from_env()?;
    config.interface = Some(interface.into());
    Ok(Device::open(&config)?)
}

async fn tour(folder: &Path) -> Result<()> {
    let mut replicas = Vec::new();
    for name in ["a", "b", "c"] {
        replicas.push(Replica::start(0, folder.join(name))?);
    }
    let addresses =
        replicas.iter().map(|it| vec![SocketAddr::from((Ipv4Addr::LOCALHOST, it.port))]);
    let mut client =
        Client::new(&[open("lo")?], &Vec::from_iter(addresses), Duration::from_secs(60))?;
    client.on_unknown =
        |index| println!("  replica {index} has restarted, so the client asks what it has stored");

    put(&mut client, "colour", "red").await?;
    put(&mut client, "essay", &"long ".repeat(100)).await?;
    client.catch_up().await;

    println!("replica 2 is killed");
    let Replica { port, ref file, .. } = replicas[2];
    let file = file.clone();
    replicas.pop();
    put(&mut client, "colour", "green").await?;
    replicas.push(Replica::start(port, file)?);
    client.catch_up().await;

    println!("replica 0 is killed");
    replicas.remove(0);
    let value = client.get(b"colour").await.map_err(|_| "no quorum has answered")?;
    println!("get colour: {}", String::from_utf8_lossy(&value.unwrap_or_default()));
    Ok(())
}

async fn put(client: &mut Client, key: &str, value: &str) -> Result<()> {
    match client.put(key.as_bytes(), value.as_bytes()).await {
        Decision::Committed(replies) => {
            let position = u64::from_be_bytes(replies[0][..].try_into()?);
            println!("put {key} = {value}: on the disks of a quorum, at position {position}");
        }
        Decision::Rejected(reason) => {
            println!("put {key}, of {} bytes: rejected with reason {reason}", value.len())
        }
        Decision::Undecided => return Err("no quorum has answered".into()),
    }
    Ok(())
}

/// A child process, which is killed when this is dropped.
struct Replica {
    process: Child,
    port: u16,
    file: PathBuf,
}

impl Replica {
    fn start(port: u16, file: PathBuf) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let process =
            command.arg(port.to_string()).arg(&file).arg("lo").stdout(Stdio::piped()).spawn()?;
        let mut this = Self { process, port, file };
        let output = this.process.stdout.take().ok_or("the replica has no output")?;
        let line = BufReader::new(output).lines().next().ok_or("the replica did not start")??;
        println!("a replica is {line}");
        this.port = line.split([' ', ',']).nth(3).unwrap_or_default().parse()?;
        Ok(this)
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
