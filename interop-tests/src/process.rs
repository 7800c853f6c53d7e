//! Running programs with their output captured and a deadline on every wait.

use std::io::{ErrorKind, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{fmt, fs, thread};

use crate::wait::poll;
use crate::{PATIENCE, sys};

/// Ways to run a [`Command`] under the harness.
pub trait Run {
    /// Starts the program in the background.
    fn start(&mut self) -> Process;

    /// Runs the program to its end, and panics with its output unless it succeeds.
    #[track_caller]
    fn run(&mut self) -> Output {
        self.start().succeed()
    }
}

impl Run for Command {
    #[track_caller]
    fn start(&mut self) -> Process {
        let words = [self.get_program()].into_iter().chain(self.get_args());
        let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        sys::allow_interrupt(self);
        let mut child = match self.spawn() {
            Ok(child) => child,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                panic!("cannot start `{name}`: not found; `make test` installs what tests need")
            }
            Err(error) => panic!("cannot start `{name}`: {error}"),
        };
        let stdout = Stream::capture(child.stdout.take().expect("piped above"));
        let stderr = Stream::capture(child.stderr.take().expect("piped above"));
        Process { name, child, stdout, stderr, patience: PATIENCE }
    }
}

/// How a program ended, and what it printed.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n--- stdout\n{}--- stderr\n{}", self.status, self.stdout, self.stderr)
    }
}

/// A running program, killed when dropped. A wait that outlasts its patience panics.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    stdout: Arc<Stream>,
    stderr: Arc<Stream>,
    patience: Duration,
}

impl Process {
    /// Sets how long each later wait may take, in place of [`PATIENCE`].
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// The process id, which `rfx run` hands on to its program.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether the program has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.try_wait().is_none()
    }

    /// Everything written to standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Everything written to standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Writes `line` and a newline to standard input.
    #[track_caller]
    pub fn send_line(&mut self, line: &str) {
        let stdin = self.child.stdin.as_mut().expect("standard input is closed");
        if let Err(error) = stdin.write_all(format!("{line}\n").as_bytes()) {
            self.fail(&format!("did not take {line:?}: {error}"));
        }
    }

    /// The next line of standard output that no call has yet returned or skipped.
    #[track_caller]
    pub fn read_line(&mut self) -> String {
        self.wait_for_line("")
    }

    /// Skips standard output up to a line that contains `text`, and returns that line.
    ///
    /// C programs buffer what they print to a pipe: start those under `stdbuf -oL`.
    #[track_caller]
    pub fn wait_for_line(&mut self, text: &str) -> String {
        self.line_of(&self.stdout, text)
    }

    /// Like [`Self::wait_for_line`], for standard error.
    #[track_caller]
    pub fn wait_for_error_line(&mut self, text: &str) -> String {
        self.line_of(&self.stderr, text)
    }

    /// Waits until something on the program's host listens on TCP `port`.
    #[track_caller]
    pub fn wait_for_port(&mut self, port: u16) {
        let id = self.id();
        let listening = || {
            let tables = ["tcp", "tcp6"].map(|name| format!("/proc/{id}/net/{name}"));
            tables.iter().flat_map(fs::read_to_string).any(|table| lists_listener(&table, port))
        };
        poll(self.patience, || (listening() || !self.is_running()).then_some(()));
        if !listening() {
            self.fail(&format!("never listened on port {port}"));
        }
    }

    /// Sends a signal, such as `libc::SIGINT`.
    pub fn signal(&mut self, signal: i32) {
        sys::signal(&mut self.child, signal).expect("cannot signal a child");
    }

    /// Ends the program as `kill -9` does.
    #[track_caller]
    pub fn kill(&mut self) -> Output {
        self.signal(libc::SIGKILL);
        self.wait()
    }

    /// Closes standard input and waits for the program to end, however it does.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        drop(self.child.stdin.take());
        let Some(status) = poll(self.patience, || self.try_wait()) else {
            self.fail(&format!("is still running after {:?}", self.patience));
        };
        if !(self.stdout.wait_for_end(self.patience) && self.stderr.wait_for_end(self.patience)) {
            self.fail("ended, but left a child behind that holds its output open");
        }
        Output { status, stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Like [`Self::wait`], but panics with the program's output unless it succeeds.
    #[track_caller]
    pub fn succeed(&mut self) -> Output {
        let output = self.wait();
        assert!(output.status.success(), "`{}` failed: {output}", self.name);
        output
    }

    fn try_wait(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("cannot wait for a child")
    }

    #[track_caller]
    fn line_of(&self, stream: &Stream, text: &str) -> String {
        match stream.line_with(text, self.patience) {
            Some(line) => line,
            None => self.fail(&format!("printed no further line with {text:?}")),
        }
    }

    #[track_caller]
    fn fail(&self, what: &str) -> ! {
        // A program that is dying may have yet to say why.
        self.stderr.wait_for_end(Duration::from_millis(500));
        let (stdout, stderr) = (self.stdout.tail(), self.stderr.tail());
        panic!("`{}` {what}\n--- stdout\n{stdout}\n--- stderr\n{stderr}", self.name);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the child is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Whether `table`, in the format of `/proc/net/tcp`, has a listener on `port`.
pub(crate) fn lists_listener(table: &str, port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    table.lines().any(|row| {
        let columns: Vec<_> = row.split_whitespace().collect();
        matches!(columns[..], [_, local, _, LISTEN, ..] if local.ends_with(&suffix))
    })
}

/// One output of a program, collected by a thread so that the pipe never fills.
#[derive(Debug, Default)]
struct Stream {
    captured: Mutex<Captured>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Captured {
    bytes: Vec<u8>,
    consumed: usize,
    ended: bool,
}

impl Stream {
    fn capture(mut pipe: impl Read + Send + 'static) -> Arc<Self> {
        let stream = Arc::new(Self::default());
        let sink = Arc::clone(&stream);
        thread::spawn(move || {
            let mut chunk = [0; 8192];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                sink.update(|captured| captured.bytes.extend(&chunk[..length]));
            }
            sink.update(|captured| captured.ended = true);
        });
        stream
    }

    fn update(&self, change: impl FnOnce(&mut Captured)) {
        change(&mut self.captured.lock().unwrap());
        self.changed.notify_all();
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.captured.lock().unwrap().bytes).into_owned()
    }

    fn tail(&self) -> String {
        let text = self.text();
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(60)..].join("\n")
    }

    fn line_with(&self, text: &str, limit: Duration) -> Option<String> {
        let mut found = None;
        self.wait(limit, |captured| {
            found = std::iter::from_fn(|| captured.next_line()).find(|line| line.contains(text));
            found.is_some() || captured.ended
        });
        found
    }

    fn wait_for_end(&self, limit: Duration) -> bool {
        self.wait(limit, |captured| captured.ended)
    }

    fn wait(&self, limit: Duration, mut done: impl FnMut(&mut Captured) -> bool) -> bool {
        let captured = self.captured.lock().unwrap();
        let waited = self.changed.wait_timeout_while(captured, limit, |captured| !done(captured));
        !waited.unwrap().1.timed_out()
    }
}

impl Captured {
    fn next_line(&mut self) -> Option<String> {
        let rest = &self.bytes[self.consumed..];
        let length = rest.iter().position(|&byte| byte == b'\n')?;
        self.consumed += length + 1;
        Some(String::from_utf8_lossy(&rest[..length]).trim_end_matches('\r').to_owned())
    }
}
