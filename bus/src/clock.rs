//! The time that the services use: the system's clock, without its forward jumps.
//!
//! The time in the event log never goes back. Time limits, the expiry of keys and billing all
//! depend on it. So one wrong reading of the clock would do permanent damage. A service therefore
//! checks the system's clock against two others:
//!
//! - The time since boot, which nobody can set. It reveals a jump that happens while the service
//!   runs.
//! - The clocks of the bus's servers. They reveal a jump that happened before the service started.
//!
//! While the system's clock is ahead of either, the service keeps counting from the last time that
//! it trusted, and `allot status` warns. A clock that was behind the bus's may catch up with it at
//! once. A jump back is followed, since it makes nothing expire. All times are in milliseconds.

use std::{
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use allot_bus_schemas::units::format_duration;
use nix::time::{ClockId, clock_gettime};

/// Clocks that NTP keeps differ by far less than this, and a step of this size changes no time
/// limit or bill noticeably.
const TOLERANCE_MS: i64 = 10_000;

static GUARD: LazyLock<Mutex<Guard>> =
    LazyLock::new(|| Mutex::new(Guard::new(system_time() - uptime_ms())));

/// Clocks are compared by their offset, which is what they show minus the time since boot. An
/// offset changes only when its clock is set.
struct Guard {
    /// The highest offset that has been trusted so far.
    max_offset: i64,
    bus_offset: Option<i64>,
}

impl Guard {
    fn new(system_offset: i64) -> Self {
        Self { max_offset: system_offset, bus_offset: None }
    }

    fn record_bus_offset(&mut self, bus_offset: i64) {
        // Only the first reading of the bus's clock may raise `max_offset`, because a bus on this
        // host jumps together with the service.
        if self.bus_offset.is_none() {
            self.max_offset = self.max_offset.max(bus_offset);
        }
        self.bus_offset = Some(bus_offset);
    }

    fn trusted_offset(&mut self, system_offset: i64) -> i64 {
        let limit = self.max_offset.min(self.bus_offset.unwrap_or(i64::MAX));
        if system_offset > limit + TOLERANCE_MS {
            return limit;
        }
        self.max_offset = self.max_offset.max(system_offset);
        system_offset
    }
}

fn guard() -> MutexGuard<'static, Guard> {
    GUARD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the time since the Unix epoch that this process trusts.
pub fn wall_clock() -> i64 {
    // The system's clock is read first, so that a pause between the two readings cannot look like a
    // forward jump.
    let system = system_time();
    let uptime = uptime_ms();
    uptime + guard().trusted_offset(system - uptime)
}

/// Returns the system's clock, unchecked. Use it only to be lenient with clients that may share
/// this host's clock.
pub fn system_time() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// Returns the milliseconds since this function was first called, on a clock that never jumps.
pub fn monotonic_ms() -> i64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_millis() as i64
}

/// Returns the time since boot. Unlike `Instant`, it advances while the machine is suspended.
pub(crate) fn uptime_ms() -> i64 {
    // Linux has had this clock since 2.6.39, so reading it does not fail.
    clock_gettime(ClockId::CLOCK_BOOTTIME)
        .map_or(0, |uptime| Duration::from(uptime).as_millis() as i64)
}

/// Records the time that a majority of the bus's servers have reached, minus [`uptime_ms`].
pub(crate) fn record_bus_offset(bus_offset: i64) {
    guard().record_bus_offset(bus_offset);
}

/// Converts a trusted time to what the bus's clock will show then. Credentials expire by that
/// clock.
pub fn to_bus_time(time: i64) -> i64 {
    let trusted_offset = wall_clock() - uptime_ms();
    let bus_lead = guard().bus_offset.map_or(0, |bus_offset| bus_offset - trusted_offset);
    if bus_lead > TOLERANCE_MS { time + bus_lead } else { time }
}

/// Returns a warning for `allot status` if the system's clock is ahead of the trusted time.
pub fn warning(service: &str) -> Option<String> {
    let lead = system_time() - wall_clock();
    if lead <= TOLERANCE_MS {
        return None;
    }
    // The lead is rounded, so that the warning reads the same each time.
    let lead = format_duration(lead + 500);
    Some(format!(
        "the clock of {service} is {lead} ahead of the time that it trusts, and is not followed; \
         set it right. If it is right, see that the bus's hosts agree with it, and restart the \
         service"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const RIGHT: i64 = 1_000_000_000;
    const HOUR: i64 = 3_600_000;

    fn started_at(system_offset: i64) -> Guard {
        let mut guard = Guard::new(system_offset);
        guard.record_bus_offset(RIGHT);
        guard
    }

    #[test]
    fn a_jump_is_not_followed_even_if_the_bus_jumps_too() {
        let mut guard = started_at(RIGHT);
        assert_eq!(guard.trusted_offset(RIGHT + HOUR), RIGHT);
        guard.record_bus_offset(RIGHT + HOUR);
        assert_eq!(guard.trusted_offset(RIGHT + HOUR), RIGHT);
    }

    #[test]
    fn a_service_that_starts_ahead_goes_by_the_bus() {
        assert_eq!(started_at(RIGHT + HOUR).trusted_offset(RIGHT + HOUR), RIGHT);
    }

    #[test]
    fn a_clock_that_was_behind_may_be_corrected() {
        let mut guard = started_at(RIGHT - HOUR);
        assert_eq!(guard.trusted_offset(RIGHT - HOUR), RIGHT - HOUR);
        assert_eq!(guard.trusted_offset(RIGHT), RIGHT);
    }

    #[test]
    fn small_steps_are_followed_however_they_add_up() {
        let mut guard = started_at(RIGHT);
        for offset in (RIGHT..RIGHT + HOUR).step_by(1_000) {
            guard.record_bus_offset(offset);
            assert_eq!(guard.trusted_offset(offset), offset);
        }
    }
}
