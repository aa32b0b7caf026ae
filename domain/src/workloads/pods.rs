//! The list of a workload's pods.
//!
//! Each command works on its own copy of the workload, and agents send a report about each pod of a
//! gang (a group of pods that start together). If every copy duplicated all the pods, handling a
//! gang's reports would take time quadratic in its size. So all pods but the first few are kept in
//! chunks, and the copies share each chunk until a pod in it changes.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::SerializeSeq};

use super::Pod;

/// Changing a pod in a copy of the workload clones a pointer to every chunk, and the pods of one
/// chunk. With this size, the two take about equally long for the largest gang.
const PODS_PER_CHUNK: usize = 32;

/// Pods in the order of their indexes. A *position* counts from 0, and differs from the pod's index
/// if an elastic workload has given up an earlier pod.
#[derive(Clone, Default)]
pub struct Pods {
    /// The first chunk is not shared, which saves most workloads two allocations.
    first: Vec<Pod>,
    /// Every chunk but the last is full.
    rest: Vec<Arc<[Pod]>>,
}

impl Pods {
    pub fn len(&self) -> usize {
        match self.rest.last() {
            Some(last) => self.rest.len() * PODS_PER_CHUNK + last.len(),
            None => self.first.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Pod> + Clone {
        self.first.iter().chain(self.rest.iter().flat_map(|chunk| chunk.iter()))
    }

    /// Returns the position of the pod with this index.
    pub fn position_of(&self, index: u32) -> Option<usize> {
        let chunk_number = self.rest.partition_point(|chunk| chunk[0].index <= index);
        let chunk: &[Pod] = match chunk_number {
            0 => &self.first,
            _ => &self.rest[chunk_number - 1],
        };
        let in_chunk = chunk.binary_search_by_key(&index, |pod| pod.index).ok()?;
        Some(chunk_number * PODS_PER_CHUNK + in_chunk)
    }

    /// Adds or removes pods. This copies all of them, and `edit` must leave them in order.
    pub(super) fn edit(&mut self, edit: impl FnOnce(&mut Vec<Pod>)) {
        let Self { first: mut all, rest } = std::mem::take(self);
        all.extend(rest.iter().flat_map(|chunk| chunk.iter().cloned()));
        edit(&mut all);
        *self = all.into();
    }
}

impl From<Vec<Pod>> for Pods {
    fn from(mut first: Vec<Pod>) -> Self {
        let later = first.split_off(first.len().min(PODS_PER_CHUNK));
        first.shrink_to_fit();
        Self { first, rest: later.chunks(PODS_PER_CHUNK).map(Arc::from).collect() }
    }
}

impl Index<usize> for Pods {
    type Output = Pod;

    fn index(&self, position: usize) -> &Pod {
        match position / PODS_PER_CHUNK {
            0 => &self.first[position],
            chunk => &self.rest[chunk - 1][position % PODS_PER_CHUNK],
        }
    }
}

impl IndexMut<usize> for Pods {
    fn index_mut(&mut self, position: usize) -> &mut Pod {
        match position / PODS_PER_CHUNK {
            0 => &mut self.first[position],
            chunk => &mut Arc::make_mut(&mut self.rest[chunk - 1])[position % PODS_PER_CHUNK],
        }
    }
}

// A snapshot holds a plain list.
impl Serialize for Pods {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(Some(self.len()))?;
        for pod in self.iter() {
            list.serialize_element(pod)?;
        }
        list.end()
    }
}

impl<'de> Deserialize<'de> for Pods {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns this many pods, whose indexes are 0, 2, 4 and so on.
    fn even_pods(count: u32) -> Pods {
        Vec::from_iter((0..count).map(|number| Pod { index: 2 * number, ..Pod::default() })).into()
    }

    #[test]
    fn every_pod_is_found_at_its_position_whatever_the_size() {
        for count in [0, 1, 31, 32, 33, 64, 65, 100] {
            let pods = even_pods(count);
            assert_eq!((pods.len(), pods.iter().count()), (count as usize, count as usize));
            for position in 0..count {
                assert_eq!(pods.position_of(2 * position), Some(position as usize));
                assert_eq!(pods.position_of(2 * position + 1), None);
                assert_eq!(pods[position as usize].index, 2 * position);
            }
        }
    }

    #[test]
    fn changing_a_copy_leaves_the_original_alone_and_copies_one_chunk() {
        let original = even_pods(100);
        let mut copy = original.clone();
        copy[70].started = true;
        assert!(copy[70].started && !original[70].started);
        let is_shared = copy.rest.iter().zip(&original.rest).map(|(a, b)| Arc::ptr_eq(a, b));
        assert_eq!(Vec::from_iter(is_shared), [true, false, true]);
    }
}
