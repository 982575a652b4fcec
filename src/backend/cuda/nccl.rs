//! A team's wire on NCCL, which is loaded only when a job has several ranks. The declarations follow `nccl.h`.
//!
//! Collectives run on the default stream, between the kernels. NCCL waits for a dead rank for ever, so `launch` watches.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, result};
use libloading::Library;

use super::memory;
use super::module::{open_context, pointer};
use crate::backend::{MESSAGE, Matrix, Wire};
use crate::error::problem;

/// The name that every package of NCCL 2 has. The bare `libnccl.so` comes only with the headers.
const LIBRARY: &str = "libnccl.so.2";
const UINT8: c_int = 1;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclComm_t`
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Communicator(*mut c_void);

const NONE: Communicator = Communicator(std::ptr::null_mut());

// SAFETY: any thread may use a communicator. One makes the collectives, and another only asks for errors.
unsafe impl Send for Communicator {}

pub struct Nccl {
    get_version: unsafe extern "C" fn(*mut c_int) -> c_int,
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Communicator, CUstream) -> c_int,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Communicator, CUstream) -> c_int,
    get_async_error: unsafe extern "C" fn(Communicator, *mut c_int) -> c_int,
    destroy: unsafe extern "C" fn(Communicator) -> c_int,
    get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    get_last_error: unsafe extern "C" fn(Communicator) -> *const c_char,
}

impl Nccl {
    pub fn load() -> Result<Self> {
        // SAFETY: the types are those in the header. The library is never unloaded, since it starts threads.
        let load = || unsafe {
            let library = Box::leak(Box::new(Library::new(LIBRARY)?));
            anyhow::Ok(Self {
                get_version: *library.get("ncclGetVersion")?,
                get_unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                all_reduce: *library.get("ncclAllReduce")?,
                all_gather: *library.get("ncclAllGather")?,
                get_async_error: *library.get("ncclCommGetAsyncError")?,
                destroy: *library.get("ncclCommDestroy")?,
                get_error_string: *library.get("ncclGetErrorString")?,
                get_last_error: *library.get("ncclGetLastError")?,
            })
        };
        let fix = "run `pip install --no-deps --target DIR nvidia-nccl-cu12` and add DIR/nvidia/nccl/lib to \
            LD_LIBRARY_PATH, or install the libnccl2 package; one GPU needs neither";
        load().map_err(|error| problem(format!("several GPUs need NCCL 2.13 or newer: {}", error.root_cause()), fix))
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give a string that lasts, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.get_error_string)(status), (self.get_last_error)(NONE)]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let fix = "NCCL_DEBUG=INFO shows more. Each rank needs a card of its own and should see all of its machine's \
            (srun --gpus-per-node); a container needs --shm-size=1g; machines may need NCCL_SOCKET_IFNAME";
        Err(problem(format!("NCCL failed: {kind}. {}", detail.trim()), fix))
    }

    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the call writes one integer.
        self.check(unsafe { (self.get_version)(&mut code) })?;
        Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
    }

    /// What the other ranks need to find this one.
    pub fn new_id(&self) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the call writes one id.
        self.check(unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(id.0.into())
    }

    /// Waits for all `size` ranks to join with the same `id`.
    pub fn join(self, card: usize, id: &[u8], rank: usize, size: usize) -> Result<NcclWire> {
        let (context, mut communicator) = (open_context(card)?, NONE);
        let staging = memory::allocate(&context, MESSAGE)?.take(1, MESSAGE);
        // SAFETY: the call writes one handle, for the card whose context is current.
        self.check(unsafe {
            (self.init_rank)(&mut communicator, size.try_into()?, UniqueId(id.try_into()?), rank.try_into()?)
        })?;
        let wire = NcclWire { nccl: self, context, communicator: Mutex::new(Some(communicator)), staging, rank, size };
        memory::zero(&wire.context, &wire.staging)?;
        // NCCL takes memory when it first needs the algorithm for a size, and a job's budget is what is left after.
        for bytes in (0..6).map(|power| MESSAGE >> (2 * power)) {
            wire.sum(&wire.staging.reshape(0, 1, bytes).cast())?;
            wire.gather(&vec![0; bytes / size])?;
        }
        Ok(wire)
    }
}

pub struct NcclWire {
    nccl: Nccl,
    context: Arc<CudaContext>,
    /// Until it is closed.
    communicator: Mutex<Option<Communicator>>,
    /// The host's values pass through here.
    staging: Matrix<u8>,
    rank: usize,
    size: usize,
}

impl NcclWire {
    fn communicator(&self) -> MutexGuard<'_, Option<Communicator>> {
        self.communicator.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A collective can block, so the lock is not held while it runs.
    fn enqueue(&self, collective: impl FnOnce(Communicator, CUstream) -> c_int) -> Result<()> {
        let communicator = self.communicator().ok_or_else(|| anyhow!("the ranks have parted"))?;
        self.context.bind_to_thread()?;
        self.nccl.check(collective(communicator, result::stream::null()))
    }

    /// Fails if the network has, which no collective reports.
    pub fn check(&self) -> Result<()> {
        let (communicator, mut status) = (self.communicator(), 0);
        if let Some(communicator) = *communicator {
            // SAFETY: the call writes one integer, and the lock keeps the communicator alive.
            self.nccl.check(unsafe { (self.nccl.get_async_error)(communicator, &mut status) })?;
        }
        self.nccl.check(status)
    }

    /// Lets the last messages leave. Every rank calls it after its last collective, and none after a failure.
    pub fn close(&self) -> Result<()> {
        let communicator = self.communicator().take();
        // SAFETY: nothing can reach the communicator any more.
        communicator.into_iter().try_for_each(|it| self.nccl.check(unsafe { (self.nccl.destroy)(it) }))
    }
}

impl Wire for NcclWire {
    fn sum(&self, values: &Matrix<f32>) -> Result<()> {
        let (at, count) = (pointer(values), values.count());
        // SAFETY: the matrix is on this card, and is not freed before the stream has drained.
        self.enqueue(|on, stream| unsafe { (self.nccl.all_reduce)(at, at, count, FLOAT32, SUM, on, stream) })
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        // NCCL works in place if a rank's bytes already lie in its own row.
        let rows = self.staging.reshape(0, self.size, bytes.len());
        let (own, mut all) = (rows.slice(self.rank..self.rank + 1), vec![0; rows.count()]);
        memory::write(&self.context, &own, bytes)?;
        let (from, to) = (pointer(&own), pointer(&rows));
        // SAFETY: `rows` has room for each rank's bytes.
        self.enqueue(|on, stream| unsafe { (self.nccl.all_gather)(from, to, bytes.len(), UINT8, on, stream) })?;
        memory::read(&self.context, &rows, &mut all)?;
        Ok(all)
    }
}
