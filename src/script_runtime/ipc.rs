//! The socket to the daemon. Events are buffered to save system calls, and a watchdog thread limits their delay.
//!
//! After `BATCH_START_TIMEOUT` the watchdog flushes the buffer, returns the runs that have not started, and reports a
//! stalled event loop. It sleeps on a kernel timer, so arming the timer wakes no thread and an idle process uses no CPU.
//! No lock is held while V8 executes. The process exits as soon as the daemon closes the socket.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use indexmap::IndexMap;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, clock_gettime, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::limits::BATCH_START_TIMEOUT;
use super::protocol::{Event, Message, Request, Run, RunKey};

const BUFFER_BYTES: usize = 64 << 10;
const LENGTH_PREFIX_BYTES: usize = 4;

static CHANNEL: OnceLock<IpcChannel> = OnceLock::new();

pub type RegisteredSocket = AsyncFd<BorrowedFd<'static>>;

pub struct IpcChannel {
    socket: UnixStream,
    timer: OwnedFd,
    inbox: Mutex<Inbox>,
    outbox: Mutex<Outbox>,
}

struct Inbox {
    read_buffer: Vec<u8>,
    partial_frame: BytesMut,
    requests: VecDeque<Request>,
}

#[derive(Default)]
struct Outbox {
    frames: Vec<u8>,
    /// The latest progress of each run, which is not yet in `frames`.
    progress: IndexMap<RunKey, (Option<f64>, Option<String>)>,
    unstarted_runs: VecDeque<Run>,
    /// When `unstarted_runs` are returned.
    start_deadline: Option<Instant>,
    is_timer_armed: bool,
    /// Whether the event loop of a module is executing, as opposed to waiting.
    is_busy: bool,
    /// The process's CPU time when the watchdog first saw the event loop's current turn.
    turn_cpu_time: Option<Duration>,
}

impl Outbox {
    fn push_frame(&mut self, run_key: RunKey, event: Event) {
        let start = self.frames.len();
        self.frames.extend_from_slice(&[0; LENGTH_PREFIX_BYTES]);
        postcard::to_io(&Message { run_key, event }, &mut self.frames).expect("a message is serializable");
        let length = (self.frames.len() - start - LENGTH_PREFIX_BYTES) as u32;
        self.frames[start..start + LENGTH_PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
    }

    fn push_progress(&mut self) {
        while let Some((run_key, (percent, message))) = self.progress.pop() {
            self.push_frame(run_key, Event::Progress { percent, message });
        }
    }

    fn push_event(&mut self, run_key: RunKey, event: Event) {
        if !matches!(event, Event::Log { .. }) {
            self.push_progress();
        }
        self.push_frame(run_key, event);
    }
}

impl IpcChannel {
    /// Takes over standard input and starts the watchdog.
    pub fn open() -> io::Result<&'static IpcChannel> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.local_addr().map_err(|_| io::Error::other("only the daemon can start a script process"))?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK)?;
        let inbox =
            Inbox { read_buffer: vec![0; BUFFER_BYTES], partial_frame: BytesMut::new(), requests: VecDeque::new() };
        let channel =
            CHANNEL.get_or_init(|| IpcChannel { socket, timer, inbox: Mutex::new(inbox), outbox: Mutex::default() });
        std::thread::Builder::new().name("watchdog".into()).stack_size(128 << 10).spawn(|| channel.run_watchdog())?;
        Ok(channel)
    }

    /// Flushes the buffered events, so that the daemon knows which runs had ended and what they logged, and exits.
    pub fn exit(status: i32) -> ! {
        if let Some(channel) = CHANNEL.get() {
            channel.flush();
        }
        exit_immediately(status)
    }

    fn lock_inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().expect("only the main thread reads")
    }

    fn lock_outbox(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock().expect("no panic under this lock")
    }

    /// Reads from the socket once, and decodes the complete frames. Returns the number of bytes read.
    fn read_socket(&self, inbox: &mut Inbox, flags: RecvFlags) -> usize {
        let byte_count = match recv(&self.socket, &mut inbox.read_buffer[..], flags) {
            Ok((byte_count @ 1.., _)) => byte_count,
            Err(Errno::AGAIN | Errno::INTR) => return 0,
            _ => exit_immediately(0),
        };
        let bytes = &mut inbox.partial_frame;
        bytes.extend_from_slice(&inbox.read_buffer[..byte_count]);
        while let Some((prefix, rest)) = bytes.split_first_chunk()
            && let Some(frame) = rest.get(..u32::from_be_bytes(*prefix) as usize)
        {
            inbox.requests.push_back(postcard::from_bytes(frame).expect("the daemon sends valid requests"));
            let frame_length = frame.len();
            bytes.advance(LENGTH_PREFIX_BYTES + frame_length);
            if frame_length > 16 * BUFFER_BYTES {
                // Frees the large allocation, which would count against the memory limit of later runs.
                *bytes = BytesMut::from(&bytes[..]);
            }
        }
        byte_count
    }

    /// Blocks until a request satisfies `predicate`. Other requests stay queued.
    pub fn receive_blocking(&self, predicate: impl Fn(&Request) -> bool) -> Request {
        let mut inbox = self.lock_inbox();
        loop {
            if let Some(index) = inbox.requests.iter().position(&predicate) {
                return inbox.requests.remove(index).expect("`index` is in range");
            }
            self.read_socket(&mut inbox, RecvFlags::empty());
        }
    }

    /// Returns whether a request has arrived, without blocking.
    pub fn has_request(&self) -> bool {
        let mut inbox = self.lock_inbox();
        self.read_socket(&mut inbox, RecvFlags::DONTWAIT) > 0 || !inbox.requests.is_empty()
    }

    pub fn take_request(&self) -> Option<Request> {
        self.lock_inbox().requests.pop_front()
    }

    /// Registers the socket with the async runtime, for `wait_for_request`.
    #[allow(unsafe_code)]
    pub fn register_socket(&'static self) -> RegisteredSocket {
        // SAFETY: The socket is in a static, so it stays open until the process exits.
        unsafe { AsyncFd::register_with_interest(self.socket.as_fd(), Interest::READABLE) }
            .expect("the socket has one registration at a time")
    }

    /// Waits until `take_request` has a request. Cancel-safe.
    pub async fn wait_for_request(&self, socket: &RegisteredSocket) {
        while self.lock_inbox().requests.is_empty() {
            let mut readiness = socket.readable().await.unwrap_or_else(|_| exit_immediately(0));
            if self.read_socket(&mut self.lock_inbox(), RecvFlags::DONTWAIT) < BUFFER_BYTES {
                readiness.clear_ready();
            }
        }
    }

    /// Queues `runs` for `take_next_run`, and returns the first, which is never returned to the daemon.
    pub fn begin_batch(&self, runs: Vec<Run>) -> Option<Run> {
        let mut outbox = self.lock_outbox();
        outbox.unstarted_runs = runs.into();
        outbox.start_deadline = Some(Instant::now() + BATCH_START_TIMEOUT);
        let first_run = outbox.unstarted_runs.pop_front();
        if !outbox.unstarted_runs.is_empty() {
            self.set_timer(&mut outbox, true);
        }
        first_run
    }

    pub fn take_next_run(&self) -> Option<Run> {
        self.lock_outbox().unstarted_runs.pop_front()
    }

    /// Buffers `event` until the next flush, and for at most `BATCH_START_TIMEOUT`.
    pub fn send(&self, run_key: RunKey, event: Event) {
        let mut outbox = self.lock_outbox();
        outbox.push_event(run_key, event);
        if outbox.frames.len() >= BUFFER_BYTES {
            self.write_frames(&mut outbox);
        }
        self.set_timer(&mut outbox, true);
    }

    pub fn send_now(&self, run_key: RunKey, event: Event) {
        let mut outbox = self.lock_outbox();
        outbox.push_event(run_key, event);
        self.write_frames(&mut outbox);
    }

    /// Buffers a progress update, which replaces the run's previous one.
    pub fn update_progress(&self, run_key: RunKey, percent: Option<f64>, message: Option<String>) {
        let mut outbox = self.lock_outbox();
        let progress = outbox.progress.entry(run_key).or_default();
        *progress = (percent.or(progress.0), message.or(progress.1.take()));
        self.set_timer(&mut outbox, true);
    }

    /// Sends the buffered events. Call this before waiting for the daemon.
    pub fn flush(&self) {
        let mut outbox = self.lock_outbox();
        self.write_frames(&mut outbox);
        outbox.is_busy = false;
        if outbox.unstarted_runs.is_empty() {
            self.set_timer(&mut outbox, false);
        }
    }

    /// Starts a turn of a module's event loop. The watchdog reports a turn that is long, until the next turn or `flush`.
    pub fn begin_turn(&self) {
        let mut outbox = self.lock_outbox();
        (outbox.is_busy, outbox.turn_cpu_time) = (true, None);
        self.set_timer(&mut outbox, true);
    }

    fn write_frames(&self, outbox: &mut Outbox) {
        outbox.push_progress();
        (&self.socket).write_all(&outbox.frames).unwrap_or_else(|_| exit_immediately(0));
        outbox.frames.clear();
        outbox.frames.shrink_to(2 * BUFFER_BYTES);
    }

    fn set_timer(&self, outbox: &mut Outbox, is_armed: bool) {
        if std::mem::replace(&mut outbox.is_timer_armed, is_armed) != is_armed {
            let delay = if is_armed { BATCH_START_TIMEOUT } else { Duration::ZERO };
            let it_value = delay.try_into().expect("the delay fits in a timespec");
            let setting = Itimerspec { it_interval: Default::default(), it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting).expect("the timer is valid");
        }
    }

    fn run_watchdog(&self) {
        loop {
            // With no flags, `poll` reports only that the daemon has closed the socket.
            let mut fds = [PollFd::new(&self.socket, PollFlags::empty()), PollFd::new(&self.timer, PollFlags::IN)];
            if poll(&mut fds, None).is_ok() && !fds[0].revents().is_empty() {
                exit_immediately(0);
            }
            let mut outbox = self.lock_outbox();
            if rustix::io::read(&self.timer, &mut [0; 8]).is_ok() {
                self.handle_timer_expiry(&mut outbox);
            }
        }
    }

    fn handle_timer_expiry(&self, outbox: &mut Outbox) {
        outbox.is_timer_armed = false;
        if !outbox.unstarted_runs.is_empty() && outbox.start_deadline <= Some(Instant::now()) {
            let run_count = std::mem::take(&mut outbox.unstarted_runs).len();
            outbox.push_frame(RunKey::default(), Event::Returned(run_count));
        }
        if outbox.is_busy {
            // CPU time is used because a loaded machine must not make a process seem stalled.
            let cpu_time = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
            let stall_time = cpu_time - *outbox.turn_cpu_time.get_or_insert(cpu_time);
            if stall_time >= BATCH_START_TIMEOUT {
                outbox.push_frame(RunKey::default(), Event::Stalled { cpu_millis: stall_time.as_millis() as u64 });
            }
        }
        self.write_frames(outbox);
        self.set_timer(outbox, outbox.is_busy || !outbox.unstarted_runs.is_empty());
    }
}

/// Exits without running V8's static destructors, which are not safe while the main thread executes JavaScript.
#[allow(unsafe_code)]
fn exit_immediately(status: i32) -> ! {
    unsafe extern "C" {
        safe fn _exit(status: i32) -> !;
    }
    _exit(status)
}
