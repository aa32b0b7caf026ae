//! The connection from a pod's process, which has preloaded this library, to the node's agent, and
//! the thread that listens on that connection.
//!
//! The first use of the link starts that thread, which keeps reconnecting for as long as the
//! process lives. While the agent is not connected, kernels are launched without a lease (a time
//! slice on the GPU). Under swap, the mode in which the agent moves GPU memory out to the host, an
//! allocation waits for the agent. On each new connection the process says again what it holds and
//! what it is waiting for, so a new agent learns all that the old one knew.

use alloc::{collections::BTreeMap, format};
use core::time::Duration;

use crate::{
    activity,
    lease::Lease,
    process,
    sync::Guard,
    sys::{self, CLOSE_ON_EXEC, Descriptor, address, call},
    terms::{self, Gpu, Mode},
    wire::{self, Frame, Message},
};

/// The longest that any thread here sleeps. It is therefore also the longest delay before the agent
/// is told that a swapped-out process has called the driver, and needs its GPU memory back.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Link {
    has_listener: bool,
    pub is_connected: bool,
    /// Whether the last attempt to connect found the socket, with or without an agent behind it.
    pub can_reach_socket: bool,
    pub lease: Lease,
    /// The bytes that the agent has granted and the process has not freed, by the GPU's index.
    held_bytes: BTreeMap<u32, u64>,
    /// The `Needs` message that awaits an answer. Only one thread asks at a time.
    request: Option<Message>,
    /// The answer to the last request, until the thread that asked has taken it.
    is_granted: Option<bool>,
}

/// Locks the link. The first call also connects it.
pub fn lock() -> Guard<'static, Link> {
    let mut link = process::get().link.lock();
    if !link.has_listener {
        link.has_listener = sys::spawn(listen);
        link.connect();
    }
    link
}

/// Under swap, asks the agent for memory and waits for its answer. Returns whether the allocation
/// may go ahead.
pub fn request_memory(gpu: Gpu, bytes: u64) -> bool {
    if terms::mode() != Some(Mode::Swap) {
        return true;
    }
    let mut link = lock();
    while link.request.is_some() || link.is_granted.is_some() {
        link = link.wait(POLL_INTERVAL);
    }
    let request = Message::Needs(gpu.index, bytes);
    link.request = Some(request);
    send(request);
    while link.has_listener && link.is_granted.is_none() {
        link = link.wait(POLL_INTERVAL);
    }
    link.request = None;
    link.notify_all();
    link.is_granted.take().unwrap_or(false)
}

/// Under swap, tells the agent that memory has been freed.
pub fn report_freed(gpu: Gpu, bytes: u64) {
    if terms::mode() != Some(Mode::Swap) {
        return;
    }
    let mut link = lock();
    if let Some(held) = link.held_bytes.get_mut(&gpu.index) {
        *held = held.saturating_sub(bytes);
    }
    send(Message::Frees(gpu.index, bytes));
}

/// The caller must hold the link's lock. A failure is ignored, because the listener will find the
/// connection closed.
pub fn send(message: Message) {
    const MSG_NOSIGNAL: usize = 0x4000;
    let frame = message.encode();
    unsafe { process::get().socket.call(call::SEND, [address(&frame), frame.len(), MSG_NOSIGNAL]) };
}

impl Link {
    fn connect(&mut self) {
        const AF_UNIX: u8 = 1;
        const SOCK_STREAM: usize = 1;
        const ECONNREFUSED: isize = 111;
        const O_PATH: usize = 0o10000000;
        if !self.has_listener {
            return;
        }
        // The socket is in this library's folder, whose path may be too long for a socket address.
        // So the folder is named by a file descriptor.
        let folder = Descriptor::closed();
        folder.open(&terms::beside_library("."), O_PATH);
        let path = format!("/proc/self/fd/{}/{}", folder.number(), wire::SOCKET);
        let peer = [&[AF_UNIX, 0], path.as_bytes()].concat();

        let socket = &process::get().socket;
        let socket_arguments = [AF_UNIX.into(), SOCK_STREAM | CLOSE_ON_EXEC, 0, 0];
        socket.set(unsafe { sys::system_call(call::SOCKET, socket_arguments) });
        let status = unsafe { socket.call(call::CONNECT, [address(peer.as_ptr()), peer.len(), 0]) };
        folder.close();
        self.is_connected = status == 0;
        self.can_reach_socket = status == 0 || status == -ECONNREFUSED;
        if !self.is_connected {
            socket.close();
            return;
        }

        for (gpu, bytes) in &self.held_bytes {
            send(Message::Holds(*gpu, *bytes));
        }
        send(Message::Active);
        if let Some(request) = self.request {
            send(request);
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Granted | Message::Denied => {
                let Some(Message::Needs(gpu, bytes)) = self.request.take() else { return };
                let is_granted = message == Message::Granted;
                self.is_granted = Some(is_granted);
                let held = self.held_bytes.entry(gpu).or_default();
                if is_granted {
                    *held += bytes;
                }
            }
            Message::LeaseGranted(grant_id) => self.lease.begin(grant_id),
            Message::LeaseExpired => self.lease.expire(),
            _ => {}
        }
    }
}

enum Received {
    Nothing,
    Frame(Frame),
    Disconnect,
}

/// Waits for one frame. On a closed descriptor this only sleeps for the timeout.
fn receive(socket: &Descriptor, timeout: Duration) -> Received {
    const POLLIN: i32 = 1;
    const MSG_WAITALL: usize = 0x100;
    let mut poll_entry = [socket.number(), POLLIN];
    let poll_arguments = [address(&raw mut poll_entry), 1, timeout.as_millis() as usize, 0];
    let ready_count = unsafe { sys::system_call(call::POLL, poll_arguments) };
    if ready_count <= 0 {
        return Received::Nothing;
    }
    let mut frame = Frame::default();
    let arguments = [address(&raw mut frame), size_of::<Frame>(), MSG_WAITALL];
    let length = unsafe { socket.call(call::RECEIVE, arguments) };
    if length == frame.len() as isize { Received::Frame(frame) } else { Received::Disconnect }
}

/// The listener thread's main function.
extern "C" fn listen(_: usize) {
    let process = process::get();
    let mut timeout = process.link.lock().lease.check_interval();
    loop {
        let received = receive(&process.socket, timeout);
        let mut link = process.link.lock();
        match received {
            Received::Nothing if link.is_connected => {}
            Received::Nothing => link.connect(),
            Received::Frame(frame) => {
                if let Some(message) = Message::decode(frame) {
                    link.handle(message);
                }
            }
            Received::Disconnect => {
                process.socket.close();
                link.is_connected = false;
                link.lease = Lease::default();
            }
        }
        if let Some(Mode::TimeSlicing { idle_after }) = terms::mode() {
            link.lease.release_if_done(idle_after);
        } else if activity::take() {
            send(Message::Active);
        }
        link.notify_all();
        timeout = link.lease.check_interval();
    }
}
