//! Keeping the pods that share a GPU to their memory. It only judges; it can see what is used, but not what is wanted.

/// An owner that is under its request is taken to want at least this part of the GPU next. Without that room its use could
/// not begin to grow.
const HEADROOM_DIVISOR: u64 = 20;

/// A pod with a fraction of the GPU. All amounts are bytes.
#[derive(Clone, Copy, Default)]
pub struct Tenant {
    pub request: u64,
    pub limit: u64,
    pub used: u64,
    /// At the look before. `None` if it is about to start.
    pub used_before: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    OverLimit,
    Reclaimed,
}

impl Tenant {
    /// How much of its request it is about to use, as far as can be told.
    fn wants(&self, gpu_bytes: u64) -> u64 {
        let unused = self.request.saturating_sub(self.used);
        match self.used_before.map(|before| self.used.saturating_sub(before)) {
            None => unused,
            Some(0) => 0,
            Some(growth) => unused.min(growth.max(gpu_bytes / HEADROOM_DIVISOR)),
        }
    }
}

/// The tenants, by their places, that lose their processes on the GPU.
pub fn judge(gpu_bytes: u64, mut free: u64, tenants: &[Tenant]) -> Vec<(usize, Verdict)> {
    let headroom = |tenant: &Tenant| {
        tenant.request.saturating_sub(tenant.used).min(gpu_bytes / HEADROOM_DIVISOR)
    };
    let growth = tenants.iter().map(|tenant| tenant.wants(gpu_bytes)).sum();
    let wanted = tenants.iter().map(headroom).fold(growth, u64::max);
    let mut bursting: Vec<_> =
        tenants.iter().enumerate().filter(|(_, tenant)| tenant.used > tenant.request).collect();
    bursting.sort_by_key(|(_, tenant)| {
        std::cmp::Reverse((tenant.used > tenant.limit, tenant.used - tenant.request))
    });
    let verdict = |(place, tenant): (usize, &Tenant)| {
        let verdict = if tenant.used > tenant.limit {
            Verdict::OverLimit
        } else {
            (free < wanted).then_some(Verdict::Reclaimed)?
        };
        free += tenant.used;
        Some((place, verdict))
    };
    bursting.into_iter().map_while(verdict).collect()
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    /// On a GPU of 100. Each is its request, its limit, its use and its use before.
    fn verdicts(tenants: &[(u64, u64, u64, Option<u64>)]) -> Vec<(usize, Verdict)> {
        let tenants: Vec<_> = tenants
            .iter()
            .map(|&(request, limit, used, used_before)| Tenant {
                request,
                limit,
                used,
                used_before,
            })
            .collect();
        judge(100, 100 - tenants.iter().map(|tenant| tenant.used).sum::<u64>(), &tenants)
    }

    #[test]
    fn a_burst_lasts_while_the_owner_has_room_to_grow() {
        assert_eq!(verdicts(&[(50, 100, 85, Some(85)), (50, 50, 10, Some(10))]), []);
        assert_eq!(verdicts(&[(50, 100, 99, Some(99)), (50, 50, 0, Some(0))]), [(0, Reclaimed)]);
        assert_eq!(verdicts(&[(50, 100, 100, Some(100))]), []);
        assert_eq!(verdicts(&[(50, 100, 70, Some(70)), (50, 50, 11, Some(10))]), []);
        assert_eq!(verdicts(&[(50, 100, 88, Some(88)), (50, 50, 11, Some(10))]), [(0, Reclaimed)]);
    }

    #[test]
    fn a_newcomer_costs_only_those_furthest_over_their_requests() {
        assert_eq!(
            verdicts(&[(30, 100, 45, Some(45)), (10, 100, 30, Some(30)), (50, 50, 0, None)]),
            [(1, Reclaimed)]
        );
    }

    #[test]
    fn the_limit_holds_however_much_is_spare_and_what_it_frees_counts() {
        assert_eq!(verdicts(&[(10, 20, 21, Some(0))]), [(0, OverLimit)]);
        assert_eq!(
            verdicts(&[(10, 100, 40, Some(40)), (30, 30, 31, Some(31)), (60, 60, 0, None)]),
            [(1, OverLimit)]
        );
    }
}
