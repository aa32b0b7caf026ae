//! Estimates how much memory a CUDA array takes, from its descriptor.

/// The driver's `CUDA_ARRAY_DESCRIPTOR`.
#[repr(C)]
pub struct Descriptor2d {
    width: u64,
    height: u64,
    format: u32,
    channels: u32,
}

/// The driver's `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
pub struct Descriptor3d {
    /// The width, the height and the depth. A dimension that the array lacks is zero.
    extents: [u64; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

impl Descriptor2d {
    pub fn bytes(&self) -> u64 {
        let Self { width, height, format, channels } = *self;
        Descriptor3d { extents: [width, height, 0], format, channels, flags: 0 }.bytes(1)
    }
}

impl Descriptor3d {
    /// Returns a lower bound for an array with this many mipmap levels. Padding is left out, and a
    /// channel of an unknown format counts as one byte.
    pub fn bytes(&self, levels: u32) -> u64 {
        // An array with either flag has no memory of its own until some is mapped into it.
        const SPARSE_OR_DEFERRED_MAPPING: u32 = 0x40 | 0x80;
        if self.flags & SPARSE_OR_DEFERRED_MAPPING != 0 {
            return 0;
        }
        // The values of `CUarray_format` in each arm are unsigned, signed and floating point.
        let channel_bytes = match self.format {
            0x03 | 0x0a | 0x20 => 4,
            0x02 | 0x09 | 0x10 => 2,
            _ => 1,
        };
        let element_bytes = channel_bytes * u64::from(self.channels);
        let level_bytes = |level: u32| {
            let extents = self.extents.iter().map(|extent| (extent >> level).max(1));
            extents.fold(element_bytes, u64::saturating_mul)
        };
        (0..levels.clamp(1, 32)).map(level_bytes).fold(0, u64::saturating_add)
    }
}
