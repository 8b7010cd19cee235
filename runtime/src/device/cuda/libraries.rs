//! Finds NVIDIA's libraries before cudarc first calls them, since it panics on a missing one.
//!
//! The loader's own path comes first. After it come the folders of pip, conda and the CUDA toolkit: a library opened
//! from there by its full path is then found again under its soname.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use cudarc::{cublaslt, cudnn, driver, nvrtc};

use super::nccl::Api;
use super::versions::{
    self, BLOCK_SCALES, CUBLAS_LT, CUDNN, CudaComponent, Driver, NCCL, NVRTC, OLDEST_DRIVER, Version,
};
use crate::device::backend::DeviceError;

/// With it, NCCL starts the kernels of all a GPU's communicators in the order of the host's calls. Without, two ranks
/// may start two collectives in opposite orders, and each wait for the other.
const LAUNCH_ORDER: &str = "NCCL_LAUNCH_ORDER_IMPLICIT";

#[derive(Clone, Debug)]
pub struct Library {
    pub path: PathBuf,
    pub version: String,
}

type Found = Result<Library, String>;

fn once<T>(
    cell: &'static OnceLock<Result<T, String>>,
    find: impl FnOnce() -> Result<T, String>,
) -> Result<&'static T, DeviceError> {
    cell.get_or_init(find).as_ref().map_err(|why| DeviceError::Unavailable(why.clone()))
}

pub(super) fn has_driver() -> bool {
    open("libcuda.so.1".as_ref())
}

fn served() -> Driver {
    let mut version = 0;
    // SAFETY: the library is loaded, and the call only writes `version`.
    let told = has_driver() && unsafe { driver::sys::cuDriverGetVersion(&mut version) }.result().is_ok();
    Driver(told.then_some(Version(version as u32 / 1000, version as u32 % 1000 / 10)))
}

pub fn driver() -> Result<&'static Library, DeviceError> {
    static FOUND: OnceLock<Found> = OnceLock::new();
    once(&FOUND, || match served().0 {
        Some(version) if version >= OLDEST_DRIVER => {
            Ok(Library { path: mapped("cuda"), version: format!("CUDA {version}") })
        }
        Some(version) => Err(format!(
            "the NVIDIA driver serves CUDA {version}; install one for CUDA {OLDEST_DRIVER} or later"
        )),
        None => Err(format!(
            "the NVIDIA driver (libcuda.so.1) is missing. Install one for CUDA {OLDEST_DRIVER} or later; in a \
             container, pass the GPU through. Without a GPU, use the CPU device"
        )),
    })
}

pub fn nvrtc() -> Result<&'static Library, DeviceError> {
    static FOUND: OnceLock<Found> = OnceLock::new();
    once(&FOUND, || {
        let path = find(&NVRTC)?;
        // NVRTC opens its builtins by name when it first compiles, and has no path of its own to find them by.
        let is_builtins = |file: &PathBuf| file_name(file).starts_with("libnvrtc-builtins.so.");
        if let Some(builtins) = entries(path.parent().unwrap_or(&path)).into_iter().find(is_builtins) {
            open(&builtins);
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is loaded, and the call only writes the two numbers.
        unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
        let version = Version(major as u32, minor as u32);
        served().check(&NVRTC, &path.to_string_lossy(), version, Some(version.0))?;
        Ok(Library { path, version: version.to_string() })
    })
}

/// Of 10,000 major + 100 minor + patch; and all three as text.
fn decode(code: u32) -> (Version, String) {
    let version = Version(code / 10_000, code / 100 % 100);
    (version, format!("{version}.{}", code % 100))
}

pub fn cublas_lt() -> Result<&'static Library, DeviceError> {
    Ok(&found_cublas_lt()?.0)
}

/// Whether cuBLASLt has the scales of blockwise FP8.
pub fn block_scales() -> Result<(), DeviceError> {
    let (Library { path, .. }, version) = found_cublas_lt()?;
    let enough = served().require(&CUBLAS_LT, &path.to_string_lossy(), *version, BLOCK_SCALES);
    enough.map_err(|why| DeviceError::Unavailable(format!("for blockwise FP8, {why}")))
}

fn found_cublas_lt() -> Result<&'static (Library, Version), DeviceError> {
    static FOUND: OnceLock<Result<(Library, Version), String>> = OnceLock::new();
    once(&FOUND, || {
        let path = find(&CUBLAS_LT)?;
        // SAFETY: the library is loaded, and the call takes nothing.
        let (version, text) = decode(unsafe { cublaslt::sys::cublasLtGetVersion() } as u32);
        served().check(&CUBLAS_LT, &path.to_string_lossy(), version, Some(version.0))?;
        Ok((Library { path, version: text }, version))
    })
}

/// Only plans for the B200's kind need it. It compiles its kernels with NVRTC, which it finds if that is loaded.
pub fn cudnn() -> Result<&'static Library, DeviceError> {
    static FOUND: OnceLock<Found> = OnceLock::new();
    once(&FOUND, || {
        if !on_path(CUDNN.stem) && !folders(CUDNN.folder).any(|folder| open(&folder.join("libcudnn.so.9"))) {
            return Err(format!(
                "libcudnn is missing, and only a B200's attention needs it. Run {}",
                served().install(&CUDNN)
            ));
        }
        // SAFETY: the library is loaded, and the calls take nothing.
        let (code, cuda) = unsafe { (cudnn::sys::cudnnGetVersion(), cudnn::sys::cudnnGetCudartVersion()) };
        let (path, (version, text)) = (mapped(CUDNN.stem), decode(code as u32));
        served().check(&CUDNN, &path.to_string_lossy(), version, Some(cuda as u32 / 1000))?;
        Ok(Library { path, version: text })
    })
}

/// Only a job of several processes needs it.
pub fn nccl() -> Result<&'static Library, DeviceError> {
    Ok(&found_nccl()?.0)
}

pub(super) fn nccl_api() -> Result<&'static Api, DeviceError> {
    Ok(&found_nccl()?.1)
}

/// Asks NCCL to keep the host's order, unless the user has said otherwise. It has no call for that, and reads the
/// variable only once; so this comes before a job starts any thread.
pub(crate) fn order_launches() {
    if env::var_os(LAUNCH_ORDER).is_none() {
        // SAFETY: Rust's own readers are locked out, and a job has no thread in a C library yet. A host whose threads
        // may read the environment from C sets the variable itself, as docs/clusters.md asks.
        unsafe { env::set_var(LAUNCH_ORDER, "1") };
    }
}

fn found_nccl() -> Result<&'static (Library, Api), DeviceError> {
    const SONAME: &str = "libnccl.so.2";
    static FOUND: OnceLock<Result<(Library, Api), String>> = OnceLock::new();
    once(&FOUND, || {
        let mut names =
            std::iter::once(SONAME.into()).chain(folders(NCCL.folder).map(|one| one.join(SONAME)));
        // SAFETY: as in `open`.
        let library =
            names.find_map(|name: PathBuf| unsafe { libloading::Library::new(name.as_os_str()) }.ok());
        let install = || served().install(&NCCL);
        let library = library.ok_or_else(|| {
            format!(
                "libnccl is missing, and only several GPUs need it. Run {}, or put {SONAME} on LD_LIBRARY_PATH",
                install()
            )
        })?;
        let path = mapped(NCCL.stem);
        let api =
            Api::of(library).map_err(|_| format!("{} is too old. Run {}", path.display(), install()))?;
        let (version, text) = decode(api.version() as u32);
        // SAFETY: the loader has mapped the same file, so nothing may change it.
        let file = std::fs::File::open(&path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
        let cuda = file.ok().and_then(|file| versions::cuda_of_nccl(&file, &text));
        served().check(&NCCL, &path.to_string_lossy(), version, cuda)?;
        Ok((Library { path, version: text }, api))
    })
}

/// Loads a library for good.
fn open(name: &Path) -> bool {
    // SAFETY: these are NVIDIA's libraries, whose initialisers have no preconditions.
    unsafe { libloading::Library::new(name.as_os_str()) }.map(std::mem::forget).is_ok()
}

fn on_path(stem: &str) -> bool {
    cudarc::get_lib_name_candidates(stem).iter().any(|name| open(name.as_ref()))
}

/// Loads the library that cudarc will pick, and returns its file. Of those in the folders, one that the driver cannot
/// serve is taken last, to be refused by its name.
fn find(part: &CudaComponent) -> Result<PathBuf, String> {
    let stem = part.stem;
    let in_folders = |majors: &Vec<u32>| {
        let holds =
            |folder: PathBuf| majors.iter().any(|major| open(&folder.join(format!("lib{stem}.so.{major}"))));
        !majors.is_empty() && folders(part.folder).any(holds)
    };
    if on_path(stem) || served().majors().iter().any(in_folders) {
        return Ok(mapped(stem));
    }
    Err(format!(
        "lib{stem} is missing. Run {}, or install the CUDA toolkit and set CUDA_HOME",
        served().install(part)
    ))
}

static HOST_PYTHON_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Gives `sys.path` where Python is the process, since its environment need not be the active one.
pub fn set_python_path(folders: Vec<PathBuf>) {
    HOST_PYTHON_PATH.get_or_init(|| folders.into_iter().filter(|folder| folder.is_absolute()).collect());
}

/// Lazy, since the last resort starts Python.
fn folders(wheel_folder: &str) -> impl Iterator<Item = PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let toolkit = |root: PathBuf| [root.join("lib64"), root.join("lib")];
    let wheels =
        move |site: PathBuf| ["cu13", wheel_folder].map(|part| site.join("nvidia").join(part).join("lib"));
    let beside_binary =
        env::current_exe().ok().and_then(|binary| Some(binary.parent()?.parent()?.to_owned()));
    let prefixes = [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX"), beside_binary].into_iter().flatten();
    let sites =
        prefixes.flat_map(|prefix| entries(&prefix.join("lib"))).map(|python| python.join("site-packages"));
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    named
        .flat_map(toolkit)
        .chain(HOST_PYTHON_PATH.get().into_iter().flatten().cloned().chain(sites).flat_map(wheels))
        .chain(toolkit("/usr/local/cuda".into()))
        .chain(std::iter::once_with(python_path).flatten().flat_map(wheels))
}

fn python_path() -> Vec<PathBuf> {
    let output = Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The file behind a loaded library.
fn mapped(stem: &str) -> PathBuf {
    let name = format!("lib{stem}.so");
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut files = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
    files.find(|file| file_name(file).starts_with(&name)).unwrap_or_else(|| name.into())
}
