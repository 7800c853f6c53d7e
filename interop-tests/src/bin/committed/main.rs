//! A service that stores messages and answers with their position: on the message API, and on TCP.
//!
//! Both run on one thread of tokio, take all that is waiting up to [`GROUP`], and sync once for it.

mod rfx;
mod tcp;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use tokio::task::{LocalSet, spawn_local};

const GROUP: usize = 256;
const WARM_UP: Duration = Duration::from_millis(300);
const MEASURED: Duration = Duration::from_secs(1);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Role {
    RfxServer,
    RfxClient,
    TcpServer,
    TcpClient,
}

#[derive(Debug, Parser)]
struct Arguments {
    role: Role,
    address: SocketAddr,
    bytes: usize,
    in_flight: usize,
    sync_ms: u64,
}

fn main() -> Result<()> {
    let Arguments { role, address, bytes, in_flight, sync_ms } = Arguments::parse();
    let disk = Disk { position: 0, bytes, sync: Duration::from_millis(sync_ms) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    LocalSet::new().block_on(&runtime, async {
        match role {
            Role::RfxServer => rfx::serve(address, disk).await,
            Role::TcpServer => tcp::serve(address, disk).await,
            Role::RfxClient => load(rfx::connect(address)?, bytes, in_flight).await,
            Role::TcpClient => load(tcp::connect(address).await?, bytes, in_flight).await,
        }
    })
}

/// It checks each message's length, and its sync is a sleep.
struct Disk {
    position: u64,
    bytes: usize,
    sync: Duration,
}

impl Disk {
    fn append(&mut self, message: &[u8]) -> u64 {
        assert_eq!(message.len(), self.bytes);
        self.position += 1;
        self.position
    }

    async fn sync(&self) -> Result<()> {
        let sync = self.sync;
        if !sync.is_zero() {
            tokio::task::spawn_blocking(move || std::thread::sleep(sync)).await?;
        }
        Ok(())
    }
}

/// Has `in_flight` tasks each `store` one message after another, and prints the figures.
async fn load(
    store: impl AsyncFn(Vec<u8>) -> Result<u64> + 'static,
    bytes: usize,
    in_flight: usize,
) -> Result<()> {
    store(vec![1; bytes]).await?;
    let (start, count, times) = (Instant::now() + WARM_UP, Cell::new(0), RefCell::new(Vec::new()));
    let shared = Rc::new((store, count, times));
    let task = |_| {
        let shared = shared.clone();
        spawn_local(async move {
            let ((store, count, times), mut last, mut began) = (&*shared, 0, Instant::now());
            while began < start + MEASURED {
                let position = store(vec![1; bytes]).await?;
                assert!(position > std::mem::replace(&mut last, position));
                let ended = Instant::now();
                count.set(count.get() + u32::from((start..start + MEASURED).contains(&ended)));
                times.borrow_mut().extend((in_flight == 1 && began > start).then(|| ended - began));
                began = ended;
            }
            Result::Ok(())
        })
    };
    for task in Vec::from_iter((0..in_flight).map(task)) {
        task.await??;
    }
    let mut times = shared.2.take();
    times.sort();
    println!("per_s={}", f64::from(shared.1.get()) / MEASURED.as_secs_f64());
    println!("median_us={}", times.get(times.len() / 2).map_or(0.0, |it| it.as_secs_f64() * 1e6));
    Ok(())
}
