//! Compiles each file in `kernels/` to a fatbin and writes `kernels.rs`, which embeds them.
//! The compiler is `$NVCC`, else the `nvcc` on the path; with neither, the binary is CPU-only.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

/// Machine code runs as it is; the PTX beside it is for cards newer than these.
const SM_80: &str = "-gencode=arch=compute_80,code=[sm_80,compute_80]";
const SM_90: &str = "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]";

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let named = env::var("NVCC").ok().filter(|name| !name.is_empty());
    let nvcc = named.as_deref().unwrap_or("nvcc");
    let (release, fatbins) = match release_of(nvcc) {
        Some(release) if release >= 12 => (release, compile(nvcc, &out)),
        _ => {
            assert!(named.is_none(), "NVCC={nvcc} is not a working nvcc of release 12.0 or newer");
            println!("cargo::rerun-if-env-changed=PATH");
            println!("cargo::warning=no nvcc 12.0 or newer: this binary is CPU-only. `make` fetches one.");
            (0, String::new())
        }
    };
    let code = format!("const NVCC_RELEASE: i32 = {release};\nstatic FATBINS: &[(&str, &[u8])] = &[{fatbins}];\n");
    fs::write(out.join("kernels.rs"), code).expect("OUT_DIR is writable");
}

/// The major release, from a line such as "Cuda compilation tools, release 13.0, V13.0.88".
fn release_of(nvcc: &str) -> Option<u32> {
    let output = Command::new(nvcc).arg("--version").output().ok()?;
    String::from_utf8_lossy(&output.stdout).split_once("release ")?.1.split('.').next()?.parse().ok()
}

/// Runs nvcc on all files at once, and returns their entries for `FATBINS`.
fn compile(nvcc: &str, out: &Path) -> String {
    let files = fs::read_dir("kernels").expect("kernels/ exists").map(|entry| entry.expect("kernels/ lists").path());
    let mut sources: Vec<_> = files.filter(|path| path.extension().is_some_and(|ending| ending == "cu")).collect();
    sources.sort();
    let start = |source: &PathBuf| {
        let name = source.file_stem().expect("a file has a name").to_string_lossy().into_owned();
        let fatbin = out.join(format!("{name}.fatbin"));
        let targets: &[&str] = if name.ends_with("sm90") { &[SM_90] } else { &[SM_80, SM_90] };
        let mut command = Command::new(nvcc);
        command
            .args(["-fatbin", "-std=c++17", "-O3", "-Xptxas=--warn-on-spills"])
            .args(targets)
            .arg(source)
            .arg("-o")
            .arg(&fatbin);
        (name, fatbin, command.stderr(Stdio::piped()).spawn().expect("nvcc starts"))
    };
    let jobs: Vec<_> = sources.iter().map(start).collect();
    let entry = |(name, fatbin, job): (String, PathBuf, Child)| {
        let output = job.wait_with_output().expect("nvcc ends");
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "nvcc failed on kernels/{name}.cu:\n{messages}");
        // Spills and serialised wgmma show nowhere else.
        messages.lines().for_each(|line| println!("cargo::warning=kernels/{name}.cu: {line}"));
        format!("({name:?}, include_bytes!({fatbin:?})), ")
    };
    jobs.into_iter().map(entry).collect()
}
