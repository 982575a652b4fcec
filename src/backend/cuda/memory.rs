//! A card's memory: taking it, and copying to and from it in order with the kernels.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, result};
use indicatif::HumanBytes;

use super::module::pointer;
use crate::backend::matrix::Memory;
use crate::backend::{Arena, Matrix};
use crate::error::problem;

struct Allocation(Arc<CudaContext>, u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.0.synchronize().is_ok() {
            // SAFETY: the last matrix in it is gone, and no kernel is running.
            let _ = unsafe { result::free_sync(self.1) };
        }
    }
}

pub fn allocate(context: &Arc<CudaContext>, bytes: usize) -> Result<Arena> {
    context.bind_to_thread()?;
    // SAFETY: a card's memory is only ever read as plain numbers.
    let address = unsafe { result::malloc_sync(bytes.max(1)) }.map_err(|error| {
        let cause = format!("the card cannot give {}: {error}", HumanBytes(bytes as u64));
        problem(cause, "stop other programs that use it, or pass a lower --memory")
    })?;
    Ok(Arena::new(Memory { address, on_host: false, _owner: Box::new(Allocation(context.clone(), address)) }, bytes))
}

pub fn write(context: &CudaContext, to: &Matrix<u8>, bytes: &[u8]) -> Result<()> {
    assert_eq!(to.count(), bytes.len());
    context.bind_to_thread()?;
    // SAFETY: the lengths agree, and the driver stages pageable memory before it returns.
    Ok(unsafe { result::memcpy_htod_async(pointer(to), bytes, result::stream::null()) }?)
}

pub fn read(context: &CudaContext, from: &Matrix<u8>, bytes: &mut [u8]) -> Result<()> {
    assert_eq!(from.count(), bytes.len());
    context.bind_to_thread()?;
    // SAFETY: the lengths agree.
    Ok(unsafe { result::memcpy_dtoh_sync(bytes, pointer(from)) }?)
}

pub fn zero(context: &CudaContext, bytes: &Matrix<u8>) -> Result<()> {
    context.bind_to_thread()?;
    // SAFETY: a matrix lies within its allocation.
    Ok(unsafe { result::memset_d8_async(pointer(bytes), 0, bytes.count(), result::stream::null()) }?)
}
