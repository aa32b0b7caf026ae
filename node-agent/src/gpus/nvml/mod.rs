//! The helper process that has NVIDIA's management library (NVML) loaded. It answers the agent's
//! requests one at a time. Any call in these modules may hang.

mod measure;
mod poll;
mod raw;
mod survey;

use std::{
    io::{self, Write},
    mem,
    sync::mpsc,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use measure::Meters;
use nix::sys::{prctl, signal::Signal};
use nvml_wrapper::{Device as Handle, Nvml, error::NvmlError};
use poll::XidListeners;

use super::messages::{Poll, Reply, Request};

/// How long [`has_gpus`] waits for the driver.
const COUNT_TIMEOUT: Duration = Duration::from_secs(20);

/// The handles of a whole GPU, and of the devices that it provides.
struct GpuHandles<'a> {
    uuid: String,
    handle: Handle<'a>,
    /// This holds either the GPU itself, or its MIG devices.
    devices: Vec<DeviceHandle<'a>>,
}

struct DeviceHandle<'a> {
    uuid: String,
    handle: Handle<'a>,
}

fn is_driver_absent(error: &NvmlError) -> bool {
    matches!(error, NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded)
}

/// Whether this machine has an NVIDIA GPU. This loads the library into the calling process, and
/// asks it on another thread in case it hangs.
pub fn has_gpus() -> anyhow::Result<bool> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(Nvml::init().and_then(|nvml| nvml.device_count())));
    let count = receiver
        .recv_timeout(COUNT_TIMEOUT)
        .context("NVIDIA's driver does not answer; check it with nvidia-smi")?;
    match count {
        Ok(count) => Ok(count > 0),
        Err(error) if is_driver_absent(&error) => Ok(false),
        Err(error) => Err(error).context("NVIDIA's driver failed; check it with nvidia-smi"),
    }
}

/// The helper's main function. It runs until its input ends, or the agent dies.
pub fn serve() -> anyhow::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let nvml = Nvml::init();
    let mut server = nvml.as_ref().map(Server::new);
    for line in io::stdin().lines() {
        let request = serde_json::from_str(&line?)?;
        let reply = match &mut server {
            Ok(server) => server.answer(request),
            Err(error) if is_driver_absent(error) => Reply::Absent(error.to_string()),
            Err(error) => Reply::Failed(error.to_string()),
        };
        writeln!(io::stdout(), "{}", serde_json::to_string(&reply)?)?;
    }
    Ok(())
}

struct Server<'a> {
    nvml: &'a Nvml,
    gpus: Vec<GpuHandles<'a>>,
    xid_listeners: XidListeners<'a>,
    meters: Meters<'a>,
    polled_at: SystemTime,
}

impl<'a> Server<'a> {
    fn new(nvml: &'a Nvml) -> Self {
        Self {
            nvml,
            gpus: Vec::new(),
            xid_listeners: XidListeners::default(),
            meters: Meters::default(),
            polled_at: SystemTime::now(),
        }
    }

    fn answer(&mut self, request: Request) -> Reply {
        match request {
            Request::Survey => self.survey(),
            Request::Poll { with_activity } => {
                let last_poll = mem::replace(&mut self.polled_at, SystemTime::now());
                let busy_since = if with_activity { Some(last_poll) } else { None };
                let xids = self.xid_listeners.take_xids();
                let devices = self.gpus.iter().flat_map(|gpu| poll::statuses(gpu, busy_since));
                Reply::Poll(Poll { xids, devices: devices.collect() })
            }
            Request::Measure => Reply::Usage(self.meters.read(&self.gpus)),
            Request::Limit { uuid, cgroup, guaranteed_bytes, max_bytes } => {
                let Some(gpu) = self.gpus.iter().find(|gpu| gpu.uuid == uuid) else {
                    return Reply::LimitSet(false);
                };
                let outcome = raw::limit_memory(&gpu.handle, &cgroup, guaranteed_bytes, max_bytes);
                Reply::LimitSet(outcome.is_ok())
            }
        }
    }

    fn survey(&mut self) -> Reply {
        let (survey, found) = match survey::survey(self.nvml) {
            Ok(surveyed) => surveyed,
            Err(error) => return Reply::Failed(error.to_string()),
        };
        self.xid_listeners.add(self.nvml, &found);
        let previous = mem::replace(&mut self.gpus, found);
        if survey.incomplete {
            // The old handle of a GPU that could not be read is kept, so that a poll can find out
            // whether the GPU is lost.
            for old in previous {
                if self.gpus.iter().all(|gpu| gpu.uuid != old.uuid) {
                    self.gpus.push(old);
                }
            }
        }
        Reply::Survey(survey)
    }
}
