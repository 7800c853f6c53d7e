//! A client: it sends each request to every replica, and goes on once most have agreed.

use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use rfx_rnic::message::{Outcome, Sender};
use rfx_rnic::{Device, Error};
use tokio::task::JoinSet;

use crate::request::Request;

/// What a quorum has said.
#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    /// With the replies.
    Committed(Vec<Vec<u8>>),
    Rejected(u32),
    /// No quorum has agreed before the deadline, so a put may or may not take effect.
    Undecided,
}

#[derive(Debug)]
pub struct Client {
    replicas: Vec<Sender>,
    timeout: Duration,
    /// The requests that are still with the slower replicas.
    stragglers: Vec<JoinSet<Option<Outcome>>>,
    /// It is told the index of a replica whose outcome was unknown at first.
    pub on_unknown: fn(usize),
}

impl Client {
    /// Each replica comes with one or more addresses.
    pub fn new(
        devices: &[Device],
        replicas: &[Vec<SocketAddr>],
        timeout: Duration,
    ) -> Result<Self, Error> {
        let replicas = replicas.iter().map(|addresses| Sender::with_routes(devices, addresses));
        Ok(Self {
            replicas: replicas.collect::<Result<_, _>>()?,
            timeout,
            stragglers: Vec::new(),
            on_unknown: |_| {},
        })
    }

    /// The clocks of the clients that write one key decide which is the later.
    pub async fn put(&mut self, key: &[u8], value: &[u8]) -> Decision {
        let version = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        self.ask_quorum(Request::Put { key, version, value }).await
    }

    /// Any quorum has a replica with the last put that was committed.
    pub async fn get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>, Decision> {
        match self.ask_quorum(Request::Get { key }).await {
            Decision::Committed(replies) => {
                let newest = replies.into_iter().max().unwrap_or_default();
                Ok(newest.get(size_of::<u64>()..).map(Into::into))
            }
            other => Err(other),
        }
    }

    /// Waits until every replica has answered every request, or its deadline has passed.
    pub async fn catch_up(&mut self) {
        for calls in std::mem::take(&mut self.stragglers) {
            calls.join_all().await;
        }
    }

    async fn ask_quorum(&mut self, request: Request<'_>) -> Decision {
        self.stragglers.retain_mut(|calls| {
            while calls.try_join_next().is_some() {}
            !calls.is_empty()
        });
        let (deadline, on_unknown) = (Instant::now() + self.timeout, self.on_unknown);
        let call = |(index, replica): (usize, &Sender)| {
            deliver(replica.clone(), request.encode(), deadline, move || on_unknown(index))
        };
        let mut calls = JoinSet::from_iter(self.replicas.iter().enumerate().map(call));
        let (quorum, mut replies, mut rejects) = (self.replicas.len() / 2 + 1, Vec::new(), 0);
        let decision = loop {
            match calls.join_next().await {
                Some(Ok(Some(Outcome::Committed(reply)))) => replies.push(reply),
                Some(Ok(Some(Outcome::Rejected(reason)))) if rejects + 1 == quorum => {
                    break Decision::Rejected(reason);
                }
                Some(Ok(Some(Outcome::Rejected(_)))) => rejects += 1,
                Some(_) => {}
                None => break Decision::Undecided,
            }
            if replies.len() == quorum {
                break Decision::Committed(replies);
            }
        };
        self.stragglers.push(calls);
        decision
    }
}

/// Has one replica apply `request` exactly once, even if it restarts meanwhile.
async fn deliver(
    replica: Sender,
    request: Vec<u8>,
    deadline: Instant,
    on_unknown: impl Fn(),
) -> Option<Outcome> {
    let mut outcome = None;
    while Instant::now() < deadline {
        outcome = match outcome {
            None => Some(replica.send(&request[..], deadline).await.ok()?),
            Some(Outcome::Unknown(id)) => {
                on_unknown();
                replica.ask(id, deadline).await.ok()?
            }
            decided => return decided,
        };
    }
    outcome
}
