//! Asking another host's kernel whether an rfx process there is running, stopped or gone.
//!
//! Each device listens on a TCP port, and closes whatever it accepts. The kernel completes a
//! connection even for a process that is stopped, and refuses it once the process has ended. So a
//! connection that stays open means a stopped process. No data is ever sent.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use rfx_link::sync::Mutex;
use rfx_link::{EventFd, Interface, Private};
use rfx_transport::cm::Presence;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Socket, TcpKeepalive, Type};

/// How many processes can be asked about at a time.
const MAX_INQUIRIES: usize = 1 << 16;
/// A call that has not connected after this gets a second beside it. The kernel would take a second
/// to repeat a lost SYN, which is longer than a requester's retries last.
const SECOND_CALL_AFTER: Duration = Duration::from_millis(20);
/// A process is asked about no more often than this.
const REST: Duration = Duration::from_millis(8);
/// An answer that nobody has wanted for this long is forgotten, and its connection closed.
const MEMORY: Duration = Duration::from_secs(5);
/// The kernel's own retries come ever more rarely, so a new connection does better after this.
const CONNECT_LIMIT: Duration = Duration::from_secs(3);
/// A running process closes the connection within this, and two round trips.
const PROMPTNESS: Duration = Duration::from_millis(100);
/// If the host of a stopped process vanishes, the connection breaks within 10 s.
const HOST_CHECK: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(5))
    .with_interval(Duration::from_secs(1))
    .with_retries(5);
/// A stream of connections must not keep the thread from its own inquiries.
const ACCEPT_BATCH: usize = 64;
/// The wait for a descriptor, when the process has none left.
const SHORTAGE_REST: Duration = Duration::from_millis(20);

pub(crate) struct PresenceSocket {
    pub port: u16,
    listener: Private<Socket>,
    interface: u32,
    inquiries: Mutex<FxHashMap<SocketAddr, Inquiry>>,
    wakeup: EventFd,
}

struct Inquiry {
    answer: Presence,
    /// When a [`Presence::Slow`] process counts as stopped.
    stopped_at: Instant,
    wanted_at: Instant,
    /// A new connection may start then. It is `None` from then until that one has ended.
    rests_until: Option<Instant>,
    /// Whether the thread is to start a connection, and from when on a second is wanted.
    wants_call: bool,
    second_call_at: Option<Instant>,
}

/// The connection of an inquiry.
struct Call {
    process: SocketAddr,
    socket: Private<Socket>,
    /// When it began, until the kernel at the other end has answered.
    connecting_since: Option<Instant>,
}

impl PresenceSocket {
    pub fn open(interface: &Interface) -> io::Result<Self> {
        let listen = |wildcard: SocketAddr| {
            let socket = open_socket(wildcard, interface.index)?;
            if wildcard.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.bind(&wildcard.into())?;
            socket.listen(i32::MAX).map(|()| socket)
        };
        let listener = listen((Ipv6Addr::UNSPECIFIED, 0).into())
            .or_else(|_| listen((Ipv4Addr::UNSPECIFIED, 0).into()))?;
        Ok(Self {
            port: listener.local_addr()?.as_socket().map_or(0, |address| address.port()),
            listener,
            interface: interface.index,
            inquiries: Mutex::default(),
            wakeup: EventFd::new()?,
        })
    }

    /// The last that was heard of the process with this presence port. It also has that checked again.
    pub fn ask(&self, process: SocketAddr) -> Presence {
        let (mut inquiries, now) = (self.inquiries.lock(), Instant::now());
        if inquiries.len() >= MAX_INQUIRIES && !inquiries.contains_key(&process) {
            return Presence::Unknown;
        }
        let inquiry = inquiries.entry(process).or_insert(Inquiry {
            answer: Presence::Unknown,
            stopped_at: now,
            wanted_at: now,
            rests_until: Some(now),
            wants_call: false,
            second_call_at: None,
        });
        inquiry.wanted_at = now;
        if inquiry.rests_until.take_if(|until| *until <= now).is_some() {
            (inquiry.wants_call, inquiry.second_call_at) = (true, Some(now + SECOND_CALL_AFTER));
            self.wakeup.signal();
        } else if inquiry.second_call_at.take_if(|at| *at <= now).is_some() {
            inquiry.wants_call = true;
            self.wakeup.signal();
        }
        match inquiry.answer {
            Presence::Slow if inquiry.stopped_at <= now => Presence::Stopped,
            answer => answer,
        }
    }

    /// Has [`Self::run`] look at whether it is to end.
    pub fn wake(&self) {
        self.wakeup.signal();
    }

    /// All sockets are made here, by a thread that is in the device's network namespace.
    pub fn run(&self, is_closing: impl Fn() -> bool) {
        let mut calls = Vec::new();
        while !is_closing() {
            let has_inquiries = self.start_calls(&mut calls);
            let mut fds = vec![
                PollFd::new(&self.wakeup, PollFlags::IN),
                PollFd::new(&self.listener, PollFlags::IN),
            ];
            fds.extend(calls.iter().map(|call| {
                let is_connecting = call.connecting_since.is_some();
                PollFd::new(
                    &call.socket,
                    if is_connecting { PollFlags::OUT } else { PollFlags::IN },
                )
            }));
            let _ = poll(&mut fds, has_inquiries.then_some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
            let ready = Vec::from_iter(fds.iter().map(|fd| !fd.revents().is_empty()));
            self.wakeup.clear();
            if ready[1] {
                self.turn_away_callers();
            }
            let mut ready = ready[2..].iter();
            calls.retain_mut(|call| self.follow(call, ready.next() == Some(&true)));
        }
    }

    /// Also ends the calls that are no longer wanted. Returns whether any inquiry is left.
    fn start_calls(&self, calls: &mut Vec<Call>) -> bool {
        // They are the program's descriptors too.
        let most = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize / 4);
        let mut inquiries = self.inquiries.lock();
        inquiries.retain(|_, inquiry| inquiry.wanted_at.elapsed() < MEMORY);
        let is_unwanted = |call: &mut Call| {
            inquiries.get(&call.process).is_none_or(|inquiry| {
                let is_spare = inquiry.answer == Presence::Slow && call.connecting_since.is_some();
                inquiry.rests_until.is_some() || is_spare
            })
        };
        let unwanted = Vec::from_iter(calls.extract_if(.., is_unwanted));
        let wanted = inquiries.iter_mut().filter(|(_, inquiry)| inquiry.wants_call);
        let wanted = wanted.take(most.saturating_sub(calls.len())).map(|(&process, inquiry)| {
            inquiry.wants_call = false;
            process
        });
        let (wanted, has_inquiries) = (Vec::from_iter(wanted), !inquiries.is_empty());
        // Opening or closing a descriptor can wait for the program, and workers take this lock.
        drop(inquiries);
        drop(unwanted);
        for process in wanted {
            match self.call(process) {
                Ok(call) => calls.push(call),
                Err(error) => self.conclude(process, answer_in(&error)),
            }
        }
        has_inquiries
    }

    fn call(&self, process: SocketAddr) -> io::Result<Call> {
        let socket = open_socket(process, self.interface)?;
        socket.set_tcp_keepalive(&HOST_CHECK)?;
        let connecting_since = Some(Instant::now());
        match socket.connect(&process.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Call { process, socket, connecting_since }),
        }
    }

    /// Returns whether the call goes on.
    fn follow(&self, call: &mut Call, is_ready: bool) -> bool {
        let answer = if !is_ready {
            if call.connecting_since.is_none_or(|since| since.elapsed() < CONNECT_LIMIT) {
                return true;
            }
            Presence::Unknown
        } else if let Ok(Some(error)) | Err(error) = call.socket.take_error() {
            answer_in(&error)
        } else if let Some(since) = call.connecting_since.take() {
            // Should another program have got the port, this has it close the connection too.
            let _ = call.socket.shutdown(Shutdown::Write);
            if let Some(inquiry) = self.inquiries.lock().get_mut(&call.process) {
                (inquiry.answer, inquiry.second_call_at) = (Presence::Slow, None);
                inquiry.stopped_at = Instant::now() + PROMPTNESS + 2 * since.elapsed();
            }
            return true;
        } else {
            Presence::Running
        };
        self.conclude(call.process, answer);
        false
    }

    fn conclude(&self, process: SocketAddr, answer: Presence) {
        if let Some(inquiry) = self.inquiries.lock().get_mut(&process) {
            (inquiry.answer, inquiry.rests_until) = (answer, Some(Instant::now() + REST));
            (inquiry.wants_call, inquiry.second_call_at) = (false, None);
        }
    }

    fn turn_away_callers(&self) {
        for _ in 0..ACCEPT_BATCH {
            match rfx_link::descriptors::briefly(|| self.listener.accept().map(drop)) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => return thread::sleep(SHORTAGE_REST),
            }
        }
    }
}

fn open_socket(like: SocketAddr, interface: u32) -> io::Result<Private<Socket>> {
    let socket =
        Private::open(|| Socket::new(Domain::for_address(like), Type::STREAM.nonblocking(), None))?;
    // It is the same option for both IP versions.
    socket.bind_device_by_index_v4(interface.try_into().ok())?;
    Ok(socket)
}

fn answer_in(error: &io::Error) -> Presence {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Presence::Absent,
        _ => Presence::Unknown,
    }
}
