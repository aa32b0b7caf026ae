//! Typed ids. All come from one counter in the state, so no two objects share an id, even across
//! types, and a smaller id is always the older object.

use allot_bus_schemas::Id;
use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl From<$name> for Id {
            fn from(id: $name) -> Self {
                Self { id: id.0 }
            }
        }
    )*};
}

ids!(ClusterId, DepartmentId, ProjectId, PoolId, TopologyId, NodeId, WorkloadId, SubjectId);
