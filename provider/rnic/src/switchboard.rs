//! Calls between the processes of one user on a host, by abstract Unix sockets.
//!
//! Each call is served by a thread of its own, so a caller that is stopped holds up no other. A caller
//! that waits for an answer does so for as long as the other process is stopped.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rfx_link::{Origin, Private};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;

use crate::sys;

const BACKLOG: i32 = 1024;

/// A connection that carries whole messages.
#[derive(Debug)]
pub struct Line(Private<OwnedFd>);

impl Line {
    /// Connects to the [`Switchboard`] called `name`. It never blocks: that process need not be running.
    pub fn dial(name: &str) -> io::Result<Self> {
        let socket = socket()?;
        net::connect(&socket, &address(name)?)?;
        ioctl_fionbio(&socket, false)?;
        Self::if_trusted(socket)
    }

    /// Anyone can reach an abstract socket, or take its name.
    fn if_trusted(socket: Private<OwnedFd>) -> io::Result<Self> {
        let is_ours = sys::peer_of(&socket).is_some_and(|(_, user)| user == geteuid().as_raw());
        if is_ours { Ok(Self(socket)) } else { Err(Errno::ACCESS.into()) }
    }

    /// It never blocks, and fails if the other end has left very many messages unread.
    pub fn send(&self, message: &[u8]) -> io::Result<()> {
        Ok(net::send(&self.0, message, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).map(drop)?)
    }

    /// Waits for a message. There is none once either end has hung up, or if it is too long.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let (_, len) = retry_on_intr(|| net::recv(&self.0, &mut *buffer, RecvFlags::TRUNC)).ok()?;
        buffer.get(..len).filter(|message| !message.is_empty())
    }

    /// Ends the call, also for a thread that is waiting in [`Self::receive`].
    pub fn hang_up(&self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

/// Answers calls until it is dropped, which hangs up on them and waits for their threads.
#[derive(Debug)]
pub struct Switchboard {
    listener: Arc<Listener>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

#[derive(Debug)]
struct Listener {
    socket: Private<OwnedFd>,
    is_closed: AtomicBool,
}

impl Switchboard {
    /// `serve` runs for each call, and is to return when the line has no more messages.
    pub fn open(
        name: &str,
        serve: impl Fn(&Arc<Line>) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = Arc::new(Listener { socket: socket()?, is_closed: false.into() });
        net::bind(&listener.socket, &address(name)?)?;
        net::listen(&listener.socket, BACKLOG)?;
        let shared = listener.clone();
        let thread = sys::spawn_without_signals("rfx-calls", move || shared.run(Arc::new(serve)))?;
        Ok(Self { listener, thread: Some(thread), origin: Origin::here() })
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.origin.is_inherited() {
            return std::mem::forget(thread);
        }
        self.listener.is_closed.store(true, SeqCst);
        let _ = net::shutdown(&self.listener.socket, Shutdown::Both);
        thread.map(JoinHandle::join);
    }
}

impl Listener {
    fn run(&self, serve: Arc<impl Fn(&Arc<Line>) + Send + Sync + 'static>) {
        // The calls' threads are detached, so that one which has ended leaves nothing behind.
        let (mut lines, (running, all_ended)) = (Vec::<Weak<Line>>::new(), mpsc::channel::<()>());
        while !self.is_closed.load(SeqCst) {
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], None);
            lines.retain(|line| line.strong_count() > 0);
            let accepted = Private::open(|| net::accept_with(&self.socket, SocketFlags::CLOEXEC));
            let Ok(socket) = accepted else {
                // The process may be out of descriptors.
                thread::sleep(Duration::from_millis(1));
                continue;
            };
            let Ok(line) = Line::if_trusted(socket).map(Arc::new) else { continue };
            lines.push(Arc::downgrade(&line));
            let (serve, running) = (serve.clone(), running.clone());
            let _ = sys::spawn_without_signals("rfx-call", move || {
                sys::contain(|| serve(&line));
                line.hang_up();
                drop((serve, running));
            });
        }
        lines.iter().filter_map(Weak::upgrade).for_each(|line| line.hang_up());
        drop(running);
        let _ = all_ended.recv();
    }
}

fn socket() -> io::Result<Private<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None))?)
}

fn address(name: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}
