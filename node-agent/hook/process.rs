//! The per-process state of the hook library, which is loaded into pods that share a GPU. The child
//! of a fork has none of its parent's GPU memory, so it starts with fresh state.

use crate::{
    link::Link,
    memory::Memory,
    sync::{Monitor, Once},
    sys::{self, Descriptor},
};

pub struct Process {
    /// A thread that holds this lock may go on to lock `link`, but not the other way round.
    pub memory: Monitor<Memory>,
    pub link: Monitor<Link>,
    pub ledger: Descriptor,
    pub socket: Descriptor,
}

static PROCESS: Once<Process> = Once::new();

pub fn get() -> &'static Process {
    PROCESS.get(|| {
        sys::__register_atfork(0, 0, reset_in_child, 0);
        Process {
            memory: Monitor::default(),
            link: Monitor::default(),
            ledger: Descriptor::closed(),
            socket: Descriptor::closed(),
        }
    })
}

/// Runs in the child of a fork. If the child kept the descriptors open, they would hold on to the
/// parent's lease (its time slice on the GPU) or to its lock on the ledger (the file that counts
/// the pod's GPU memory) after the parent had died.
extern "C" fn reset_in_child() {
    // SAFETY: the child of a fork has only one thread.
    if let Some(parent) = unsafe { PROCESS.reset() } {
        parent.ledger.close();
        parent.socket.close();
    }
}
