//! Decides which of the pods that share a GPU must lose their processes on it. This does no I/O.
//!
//! A pod's request is guaranteed. Up to its limit, it may borrow memory that others have requested
//! but do not use. A pod that is over its limit is always killed. Borrowers are killed, the largest
//! first, while the free memory is less than the owners (the pods that requested it) are about to
//! need. The watchdog sees what is used but not what is wanted, so it has to estimate that need.

use std::cmp::Reverse;

/// The headroom is the GPU's memory divided by this number. That much is kept free for a pod that
/// uses less than its request, because its use could not begin to grow on a full GPU.
const HEADROOM_DIVISOR: u64 = 20;

/// A pod with a fraction of the GPU. All amounts are bytes.
#[derive(Clone, Copy, Default)]
pub struct Tenant {
    pub request: u64,
    pub limit: u64,
    pub used: u64,
    /// What the pod used at the previous poll. This is `None` if it is about to start.
    pub used_before: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KillReason {
    OverLimit,
    /// The pod is within its limit, but the owner of the memory that it borrowed needs it.
    Reclaimed,
}

impl Tenant {
    fn unused_request(&self) -> u64 {
        self.request.saturating_sub(self.used)
    }

    /// Estimates how much more of its request the pod is about to use.
    fn expected_growth(&self, headroom: u64) -> u64 {
        let Some(used_before) = self.used_before else { return self.unused_request() };
        match self.used.saturating_sub(used_before) {
            0 => 0,
            growth => self.unused_request().min(growth.max(headroom)),
        }
    }
}

/// Returns the index of each tenant that must be killed, with the reason.
pub fn select_victims(
    gpu_bytes: u64,
    mut free_bytes: u64,
    tenants: &[Tenant],
) -> Vec<(usize, KillReason)> {
    // There must be space for all the growth that is expected, and for any one owner to start
    // growing.
    let headroom = gpu_bytes / HEADROOM_DIVISOR;
    let growth = tenants.iter().map(|tenant| tenant.expected_growth(headroom)).sum();
    let headrooms = tenants.iter().map(|tenant| tenant.unused_request().min(headroom));
    let wanted_bytes = headrooms.fold(growth, u64::max);

    let mut borrowers: Vec<_> =
        tenants.iter().enumerate().filter(|(_, tenant)| tenant.used > tenant.request).collect();
    borrowers.sort_by_key(|(_, tenant)| {
        let is_over_limit = tenant.used > tenant.limit;
        Reverse((is_over_limit, tenant.used - tenant.request))
    });
    let mut victims = Vec::new();
    for (index, tenant) in borrowers {
        if tenant.used > tenant.limit {
            victims.push((index, KillReason::OverLimit));
        } else if free_bytes < wanted_bytes {
            victims.push((index, KillReason::Reclaimed));
        } else {
            break;
        }
        free_bytes += tenant.used;
    }
    victims
}

#[cfg(test)]
mod tests {
    use super::{KillReason::*, *};

    /// The GPU has 100 bytes. Each tenant is its request, limit, use and previous use.
    fn victims(tenants: &[(u64, u64, u64, Option<u64>)]) -> Vec<(usize, KillReason)> {
        let tenants: Vec<_> = tenants
            .iter()
            .map(|&(request, limit, used, used_before)| Tenant {
                request,
                limit,
                used,
                used_before,
            })
            .collect();
        select_victims(100, 100 - tenants.iter().map(|tenant| tenant.used).sum::<u64>(), &tenants)
    }

    #[test]
    fn a_burst_lasts_while_the_owner_has_room_to_grow() {
        assert_eq!(victims(&[(50, 100, 85, Some(85)), (50, 50, 10, Some(10))]), []);
        assert_eq!(victims(&[(50, 100, 99, Some(99)), (50, 50, 0, Some(0))]), [(0, Reclaimed)]);
        assert_eq!(victims(&[(50, 100, 100, Some(100))]), []);
        assert_eq!(victims(&[(50, 100, 70, Some(70)), (50, 50, 11, Some(10))]), []);
        assert_eq!(victims(&[(50, 100, 88, Some(88)), (50, 50, 11, Some(10))]), [(0, Reclaimed)]);
    }

    #[test]
    fn a_newcomer_costs_only_those_furthest_over_their_requests() {
        assert_eq!(
            victims(&[(30, 100, 45, Some(45)), (10, 100, 30, Some(30)), (50, 50, 0, None)]),
            [(1, Reclaimed)]
        );
    }

    #[test]
    fn the_limit_holds_however_much_is_spare_and_what_it_frees_counts() {
        assert_eq!(victims(&[(10, 20, 21, Some(0))]), [(0, OverLimit)]);
        assert_eq!(
            victims(&[(10, 100, 40, Some(40)), (30, 30, 31, Some(31)), (60, 60, 0, None)]),
            [(1, OverLimit)]
        );
    }
}
