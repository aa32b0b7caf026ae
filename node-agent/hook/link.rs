//! The process's connection to the agent, and the thread that listens on it.
//!
//! While the agent is away, launches go ahead without turns, and under swap an allocation waits. A new agent is told all
//! that the old one knew.

use alloc::{collections::BTreeMap, format};
use core::time::Duration;

use crate::{
    activity, process,
    sys::{self, CLOSE_ON_EXEC, Descriptor, Guard, address, call},
    terms::{self, Gpu, Mode},
    turn::Turn,
    wire::{self, Frame, Message},
};

/// Also how soon a swapped process that calls the driver is heard of.
pub const PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Link {
    has_listener: bool,
    pub is_connected: bool,
    /// It got as far as the socket, whether or not an agent was there.
    pub has_way: bool,
    pub turn: Turn,
    /// By GPU, as the agent has agreed.
    held: BTreeMap<u32, u64>,
    /// One thread asks at a time.
    asking: Option<Message>,
    answer: Option<bool>,
}

/// Connects at the first use.
pub fn get() -> Guard<'static, Link> {
    let mut link = process::get().link.lock();
    if !link.has_listener {
        link.has_listener = sys::spawn(listen);
        link.connect();
    }
    link
}

pub fn ask_for_room(gpu: Gpu, bytes: u64) -> bool {
    if terms::mode() != Some(Mode::Swap) {
        return true;
    }
    let mut link = get();
    while link.asking.is_some() || link.answer.is_some() {
        link = link.wait(PAUSE);
    }
    send(*link.asking.insert(Message::Needs(gpu.place, bytes)));
    while link.has_listener && link.answer.is_none() {
        link = link.wait(PAUSE);
    }
    link.asking = None;
    link.announce();
    link.answer.take().unwrap_or(false)
}

pub fn tell_of_freeing(gpu: Gpu, bytes: u64) {
    if terms::mode() == Some(Mode::Swap) {
        let mut link = get();
        link.held.entry(gpu.place).and_modify(|held| *held = held.saturating_sub(bytes));
        send(Message::Frees(gpu.place, bytes));
    }
}

/// With the link locked. A failure is left for the listener to find.
pub fn send(message: Message) {
    const NO_SIGNAL: usize = 0x4000;
    unsafe {
        process::get()
            .socket
            .call(call::SEND, [address(&message.encode()), size_of::<Frame>(), NO_SIGNAL])
    };
}

impl Link {
    /// By way of a descriptor of the folder, whose path may be too long for a socket's address.
    fn connect(&mut self) {
        const LOCAL: u8 = 1;
        const STREAM: usize = 1;
        const REFUSED: isize = -111;
        const ONLY_PATH: usize = 0o10000000;
        if !self.has_listener {
            return;
        }
        let (socket, folder) = (&process::get().socket, Descriptor::closed());
        folder.open(&terms::beside_library("."), ONLY_PATH);
        let to =
            [&[LOCAL, 0], format!("/proc/self/fd/{}/{}", folder.number(), wire::SOCKET).as_bytes()]
                .concat();
        socket.set(unsafe {
            sys::system_call(call::SOCKET, [LOCAL.into(), STREAM | CLOSE_ON_EXEC, 0, 0])
        });
        let status = unsafe { socket.call(call::CONNECT, [address(to.as_ptr()), to.len(), 0]) };
        (self.is_connected, self.has_way) = (status == 0, [0, REFUSED].contains(&status));
        folder.close();
        if !self.is_connected {
            return socket.close();
        }
        let held = self.held.iter().map(|(gpu, bytes)| Message::Holds(*gpu, *bytes));
        held.chain([Message::Active]).chain(self.asking).for_each(send);
    }

    fn hear(&mut self, message: Message) {
        match message {
            Message::Room | Message::NoRoom => {
                if let Some(Message::Needs(gpu, bytes)) = self.asking.take() {
                    self.answer = Some(message == Message::Room);
                    *self.held.entry(gpu).or_default() +=
                        if message == Message::Room { bytes } else { 0 };
                }
            }
            Message::Turn(number) => self.turn.begin(number),
            Message::TurnIsOver => self.turn.end(),
            _ => {}
        }
    }
}

enum Heard {
    Nothing,
    Frame(Frame),
    HangUp,
}

fn receive(socket: &Descriptor, patience: Duration) -> Heard {
    const READABLE: i32 = 1;
    const WHOLE: usize = 0x100;
    let (mut watched, mut frame) = ([socket.number(), READABLE], Frame::default());
    if unsafe {
        sys::system_call(
            call::POLL,
            [address(&raw mut watched), 1, patience.as_millis() as usize, 0],
        )
    } <= 0
    {
        return Heard::Nothing;
    }
    let length =
        unsafe { socket.call(call::RECEIVE, [address(&raw mut frame), frame.len(), WHOLE]) };
    if length == frame.len() as isize { Heard::Frame(frame) } else { Heard::HangUp }
}

extern "C" fn listen(_: usize) {
    let process = process::get();
    let mut patience = process.link.lock().turn.patience();
    loop {
        let (heard, mut link) = (receive(&process.socket, patience), process.link.lock());
        match heard {
            Heard::Nothing if link.is_connected => {}
            Heard::Nothing => link.connect(),
            Heard::Frame(frame) => {
                Message::decode(frame).into_iter().for_each(|message| link.hear(message))
            }
            Heard::HangUp => {
                process.socket.close();
                (link.is_connected, link.turn) = (false, Turn::default());
            }
        }
        match terms::mode() {
            Some(Mode::Turns { idle_after }) => link.turn.yield_if_done(idle_after),
            _ if activity::take() => send(Message::Active),
            _ => {}
        }
        link.announce();
        patience = link.turn.patience();
    }
}
