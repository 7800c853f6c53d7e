//! Answers viewers, on threads that nothing else waits for.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rfx_link::EventFd;
use rfx_link::Private;
use rfx_link::descriptors::read_file;
use rfx_usermem::checkers::sanitizers::own_thread;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Uid, geteuid};

use super::measure::measure;
use super::{Request, SOCKETS};
use crate::engine::Engine;
use crate::sys;

const MOST_VIEWERS: usize = 8;
/// How long a viewer can take to ask, and to read the answer.
const PATIENCE: Duration = Duration::from_secs(2);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Debug)]
pub(crate) struct Server {
    /// Once rung, it is never silenced.
    stop: Arc<EventFd>,
    thread: JoinHandle<()>,
}

impl Server {
    pub fn start(engine: Arc<Engine>) -> io::Result<Self> {
        let name = format!("{SOCKETS}{:08x}{:08x}", sys::random(), sys::random());
        let listener = Private::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
        })?;
        net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&listener, 128)?;
        let (owner, stop) = (geteuid(), Arc::new(EventFd::new()?));
        let event = stop.clone();
        let run = move || serve(&engine, listener.as_fd(), owner, &event);
        Ok(Self { stop, thread: sys::spawn_without_signals("rfx-stat", run)? })
    }

    /// Returns once its threads have let go of the engine.
    pub fn stop(self) {
        self.stop.signal();
        let _ = self.thread.join();
    }
}

fn serve(engine: &Engine, listener: BorrowedFd, owner: Uid, stop: &EventFd) {
    thread::scope(|scope| {
        // Each has a share. Their threads are detached, so that one which has ended leaves nothing behind.
        let viewers = Arc::new(());
        while wait(stop, listener, PollFlags::IN, None) == Some(true) {
            let Ok(socket) = Private::open(|| net::accept_with(listener, FLAGS)) else {
                // The process is out of descriptors.
                thread::sleep(Duration::from_millis(20));
                continue;
            };
            if Arc::strong_count(&viewers) <= MOST_VIEWERS && may_look(&socket, owner) {
                let share = viewers.clone();
                let answer = move || {
                    engine.nic().recorder.watch(|| Viewer { socket, stop }.answer(engine));
                    drop(share);
                };
                let _ = thread::Builder::new().spawn_scoped(scope, || own_thread(answer));
            }
        }
    });
}

fn may_look(socket: &OwnedFd, owner: Uid) -> bool {
    sys::peer_of(socket)
        .is_some_and(|(_, user)| user == 0 || user == owner.as_raw() && !stands_for_anybody(owner))
}

/// In a user namespace, all the users that it does not map appear as one.
fn stands_for_anybody(user: Uid) -> bool {
    let read = |path| read_file(path).unwrap_or_default();
    user.as_raw() == read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534)
        && !read("/proc/self/uid_map").trim().ends_with(&u32::MAX.to_string())
}

/// Whether `socket` became ready in time. `None` if it is closed, or the device is closing.
fn wait(
    stop: &EventFd,
    socket: BorrowedFd,
    until: PollFlags,
    limit: Option<Duration>,
) -> Option<bool> {
    let mut fds = [PollFd::new(stop, PollFlags::IN), PollFd::new(&socket, until)];
    let limit = limit.and_then(|limit| limit.try_into().ok());
    // Stopping and continuing the process can interrupt it.
    rustix::io::retry_on_intr(|| poll(&mut fds, limit.as_ref())).ok()?;
    let [stop, socket] = fds.map(|fd| fd.revents());
    (stop.is_empty() && until.contains(socket)).then_some(!socket.is_empty())
}

struct Viewer<'a> {
    socket: Private<OwnedFd>,
    stop: &'a EventFd,
}

impl Viewer<'_> {
    fn answer(&self, engine: &Engine) -> Option<()> {
        let milliseconds = self.request()?.milliseconds.min(Request::LONGEST);
        let pause = |time| self.wait(PollFlags::empty(), time).map(drop);
        let snapshot = measure(&engine.workers, Duration::from_millis(milliseconds.into()), pause)?;
        let mut line = serde_json::to_vec(&snapshot).ok()?;
        line.push(b'\n');
        let (mut rest, start) = (&line[..], Instant::now());
        while !rest.is_empty() {
            self.wait(PollFlags::OUT, PATIENCE.checked_sub(start.elapsed())?)?;
            match net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => {}
                sent => rest = &rest[sent.ok()?..],
            }
        }
        Some(())
    }

    fn request(&self) -> Option<Request> {
        let (mut line, mut len, start) = ([0; 1024], 0, Instant::now());
        while !line[..len].ends_with(b"\n") {
            self.wait(PollFlags::IN, PATIENCE.checked_sub(start.elapsed())?)?;
            len += rustix::io::read(&self.socket, &mut line[len..]).ok().filter(|&got| got > 0)?;
        }
        serde_json::from_slice(&line[..len]).ok()
    }

    fn wait(&self, until: PollFlags, limit: Duration) -> Option<bool> {
        wait(self.stop, self.socket.as_fd(), until, Some(limit))
    }
}
