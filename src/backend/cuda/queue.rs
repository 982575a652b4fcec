//! Launching kernels, in order on the default stream, and timing them on request.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use cudarc::driver::sys::{self, CUevent_flags, CUlaunchAttributeID};
use cudarc::driver::{CudaContext, CudaEvent, result};

use super::module::Kernel;
use crate::backend::Timed;

type Timeline = Option<Vec<(String, [CudaEvent; 2])>>;

pub struct Queue {
    pub context: Arc<CudaContext>,
    timeline: Mutex<Timeline>,
}

impl Queue {
    pub fn new(context: Arc<CudaContext>) -> Arc<Self> {
        Arc::new(Self { context, timeline: Mutex::default() })
    }

    fn timeline(&self) -> MutexGuard<'_, Timeline> {
        self.timeline.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn now(&self) -> Result<CudaEvent> {
        Ok(self.context.default_stream().record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?)
    }

    /// # Safety
    /// Each argument points at a value with the layout of the kernel's parameter, and the shapes are those that
    /// the kernel's header asks for.
    pub unsafe fn launch(&self, kernel: &Kernel, grid: [usize; 3], arguments: &mut [*mut c_void]) -> Result<()> {
        self.context.bind_to_thread()?;
        let [x, y, z] = grid.map(|blocks| blocks as u32);
        // SAFETY: zeros are a valid attribute.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: kernel.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared,
            hStream: result::stream::null(),
            attrs: &mut overlap,
            numAttrs: kernel.starts_early.into(),
        };
        let mut timeline = self.timeline();
        let start = timeline.is_some().then(|| self.now()).transpose()?;
        unsafe { sys::cuLaunchKernelEx(&config, kernel.function, arguments.as_mut_ptr(), std::ptr::null_mut()) }
            .result()
            .with_context(|| format!("kernel {} on a grid of {grid:?}", kernel.name))?;
        if let (Some(timeline), Some(start)) = (&mut *timeline, start) {
            timeline.push((kernel.name.clone(), [start, self.now()?]));
        }
        Ok(())
    }

    /// Renames the last kernel in the timeline, if there is one.
    pub fn label(&self, name: impl FnOnce() -> String) {
        if let Some(last) = self.timeline().as_mut().and_then(|timeline| timeline.last_mut()) {
            last.0 = name();
        }
    }

    pub fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Timed>> {
        let origin = self.now()?;
        *self.timeline() = Some(Vec::new());
        let outcome = work();
        let timeline = self.timeline().take().unwrap_or_default();
        outcome?;
        let timed = |(name, [start, end]): &(String, [CudaEvent; 2])| {
            let [start, seconds] = [origin.elapsed_ms(start)?, start.elapsed_ms(end)?].map(|ms| f64::from(ms) / 1e3);
            Ok(Timed { name: name.clone(), start, seconds })
        };
        timeline.iter().map(timed).collect()
    }
}

/// `launch!(kernel, grid, arguments...)`. The arguments mirror the kernel's parameters, in order.
macro_rules! launch {
    ($kernel:expr, $grid:expr, $($argument:expr),+) => {
        match (&$kernel, $grid, &mut [$(std::ptr::from_ref(&$argument).cast_mut().cast()),+]) {
            // SAFETY: the structs here are `repr(C)` mirrors of those in `kernels/`; the kernel tests run each pair.
            (kernel, grid, arguments) => unsafe { kernel.queue().launch(kernel, grid, arguments) },
        }
    };
}
pub(super) use launch;
