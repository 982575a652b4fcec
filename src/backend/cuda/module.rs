//! Finding a usable card, and loading the embedded kernels.

use std::ffi::CString;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};

use super::queue::Queue;
use crate::backend::Matrix;
use crate::error::problem;

include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

const OR_CPU: &str = "or pass --device cpu";
const REBUILD: &str = "run `make install` in a clone on this machine, which fetches a matching nvcc, or set NVCC to \
    one and repeat `cargo install` with --force";

fn has_driver() -> bool {
    // SAFETY: loading the driver's library runs only its initialisers.
    unsafe { sys::is_culib_present() }
}

/// Whether there is a card at all. One whose driver is broken or out of reach counts.
pub fn has_card() -> bool {
    if !has_driver() {
        return Path::new("/dev/nvidiactl").exists();
    }
    match result::init().and_then(|()| result::device::get_count()) {
        Ok(cards) => cards > 0,
        Err(DriverError(code)) => !matches!(code, CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY),
    }
}

/// How many cards this process can use.
pub fn cards() -> usize {
    if has_driver() { CudaContext::device_count().map_or(0, |cards| cards as usize) } else { 0 }
}

/// The CUDA version that the driver supports, such as 12040; 0 without a driver.
fn driver_version() -> i32 {
    let mut version = 0;
    if has_driver() {
        // SAFETY: the call writes one integer.
        let _ = unsafe { sys::cuDriverGetVersion(&mut version) };
    }
    version
}

fn supports(driver: i32) -> String {
    format!("supports CUDA {}.{}", driver / 1000, driver % 1000 / 10)
}

/// The driver and this binary's kernels, for people.
pub fn versions() -> [String; 2] {
    let driver = match driver_version() {
        0 => "no NVIDIA driver".into(),
        version => supports(version),
    };
    [driver, if NVCC_RELEASE == 0 { "CPU only".into() } else { format!("with kernels from CUDA {NVCC_RELEASE}") }]
}

/// Refuses a card that these kernels cannot run on. `driver` is the CUDA version it supports, such as 12040.
fn check(nvcc_release: i32, driver: i32, (major, minor): (i32, i32)) -> Result<()> {
    let supported = format!("the NVIDIA driver {}", supports(driver));
    Err(if major < 8 {
        problem(format!("the card is sm_{major}{minor}, which has no bf16"), format!("use sm_80 or newer, {OR_CPU}"))
    } else if driver < 12000 {
        problem(format!("{supported}, and 12.0 is the least"), format!("install driver 525 or newer, {OR_CPU}"))
    } else if nvcc_release == 0 {
        problem("this binary was built without nvcc, so it has no CUDA kernels", format!("{REBUILD}; {OR_CPU}"))
    } else if driver / 1000 < nvcc_release {
        problem(
            format!("{supported}, but the kernels were built with CUDA {nvcc_release}"),
            format!("{REBUILD}; or update the driver; {OR_CPU}"),
        )
    } else {
        return Ok(());
    })
}

pub fn open_context(ordinal: usize) -> Result<Arc<CudaContext>> {
    if !has_driver() {
        let fix = format!("install the NVIDIA driver (in a container, start it with --gpus all), {OR_CPU}");
        return Err(problem("the NVIDIA driver's library, libcuda, was not found", fix));
    }
    let context = CudaContext::new(ordinal).map_err(|error| {
        problem(format!("card {ordinal} cannot be opened: {error}"), format!("check it with nvidia-smi, {OR_CPU}"))
    })?;
    check(NVCC_RELEASE, driver_version(), context.compute_capability()?)?;
    Ok(context)
}

/// The kernels of one file in `kernels/`.
pub struct Module {
    handle: sys::CUmodule,
    queue: Arc<Queue>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
unsafe impl Sync for Module {}

impl Module {
    pub fn load(queue: &Arc<Queue>, name: &str) -> Result<Arc<Self>> {
        let (_, fatbin) = FATBINS.iter().find(|(file, _)| *file == name).expect("build.rs embeds every kernel file");
        // The driver wants the image aligned, which `include_bytes!` does not promise.
        let image: Vec<u64> = bytemuck::pod_collect_to_vec(fatbin);
        // SAFETY: the image is nvcc's output, whole.
        let handle = unsafe { result::module::load_data(image.as_ptr().cast()) }.map_err(|error| {
            problem(format!("the driver cannot load the kernels: {error}"), format!("update the driver, {OR_CPU}"))
        })?;
        Ok(Arc::new(Self { handle, queue: queue.clone() }))
    }

    /// The kernel `name`, to run in blocks of `threads` with `shared` bytes of dynamic shared memory.
    pub fn kernel(self: &Arc<Self>, name: &str, threads: u32, shared: usize) -> Result<Kernel> {
        // SAFETY: the module is loaded, and stays so for as long as the kernel holds it.
        let function = unsafe { result::module::get_function(self.handle, CString::new(name)?) }?;
        let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: as above.
        unsafe { result::function::set_function_attribute(function, limit, shared as i32) }?;
        Ok(Kernel {
            name: name.to_owned(),
            function,
            threads,
            shared: shared as u32,
            starts_early: false,
            module: self.clone(),
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.queue.context.synchronize().is_ok() {
            // SAFETY: no kernel holds the module any more, and none is running.
            let _ = unsafe { result::module::unload(self.handle) };
        }
    }
}

#[derive(Clone)]
pub struct Kernel {
    pub name: String,
    pub function: sys::CUfunction,
    pub threads: u32,
    pub shared: u32,
    /// Whether it may start before the kernel before it has ended. Only code built for sm_90 knows to wait for that.
    pub starts_early: bool,
    pub module: Arc<Module>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernel {}
unsafe impl Sync for Kernel {}

impl Kernel {
    pub fn queue(&self) -> &Queue {
        &self.module.queue
    }
}

/// `View` in `common.cuh`. The default is an absent matrix.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct View {
    data: u64,
    rows: i32,
    cols: i32,
    stride: i32,
}

impl View {
    /// The leading `cols` columns.
    pub fn cut(self, cols: usize) -> Self {
        Self { cols: int(cols), ..self }
    }
}

pub fn int(n: usize) -> i32 {
    n.try_into().expect("a side of a matrix is below 2^31")
}

pub fn pointer<T: Pod>(matrix: &Matrix<T>) -> u64 {
    matrix.address(false)
}

pub fn view<T: Pod>(matrix: &Matrix<T>) -> View {
    View { data: pointer(matrix), rows: int(matrix.rows()), cols: int(matrix.cols()), stride: int(matrix.cols()) }
}

#[cfg(test)]
mod tests {
    use super::check;

    #[test]
    fn an_unusable_card_is_refused_with_its_fix() {
        for (nvcc, driver, card, fix) in [
            (13, 13000, (7, 5), "use sm_80 or newer"),
            (12, 11080, (8, 0), "install driver 525"),
            (0, 13000, (9, 0), "run `make install`"),
            (13, 12040, (9, 0), "fetches a matching nvcc"),
        ] {
            let message = check(nvcc, driver, card).unwrap_err().to_string();
            assert!(message.contains(fix) && message.contains("--device cpu"), "{message}");
        }
        assert!(check(12, 13000, (8, 6)).is_ok() && check(13, 13000, (12, 0)).is_ok());
    }
}
