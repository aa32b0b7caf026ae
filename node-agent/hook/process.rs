//! All that belongs to one process. The child of a fork has none of its parent's GPU memory, and starts afresh.

use crate::{
    link::Link,
    memory::Memory,
    sys::{self, Descriptor, Monitor, Once},
};

pub struct Process {
    /// Whoever holds it may go on to lock `link`, but not the other way round.
    pub memory: Monitor<Memory>,
    pub link: Monitor<Link>,
    pub ledger: Descriptor,
    pub socket: Descriptor,
}

static PROCESS: Once<Process> = Once::new();

pub fn get() -> &'static Process {
    PROCESS.get(|| {
        sys::__register_atfork(0, 0, start_afresh, 0);
        let [ledger, socket] = [Descriptor::closed(), Descriptor::closed()];
        Process { memory: Monitor::default(), link: Monitor::default(), ledger, socket }
    })
}

/// Left open, its descriptors would keep the parent's turn or the ledger's lock after the parent has died.
extern "C" fn start_afresh() {
    // SAFETY: a child has one thread.
    if let Some(parent) = unsafe { PROCESS.forget() } {
        parent.ledger.close();
        parent.socket.close();
    }
}
