//! Finds NVIDIA's libraries before cudarc first calls them, since it panics on a missing one.
//!
//! The loader's own path comes first. After it come the folders of pip, conda and the CUDA toolkit: a library opened
//! from there by its full path is then found again under its soname.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use cudarc::{cublaslt, driver, nvrtc};

use super::nccl::Api;
use crate::backend::DeviceError;

/// The first driver with every call that the back end makes, as 1000 major + 10 minor.
const OLDEST_DRIVER: i32 = 12_080;
const OLDEST_NCCL: i32 = 21_800;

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

pub fn driver() -> Result<&'static Library, DeviceError> {
    static FOUND: OnceLock<Found> = OnceLock::new();
    once(&FOUND, || {
        if !has_driver() {
            return Err(
                "the NVIDIA driver (libcuda.so.1) is missing. Install one for CUDA 12.8 or later; in a \
                        container, pass the GPU through. Without a GPU, use the CPU device"
                    .into(),
            );
        }
        let mut version = 0;
        // SAFETY: the library is loaded, and the call only writes `version`.
        let status = unsafe { driver::sys::cuDriverGetVersion(&mut version) };
        let text = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
        if status.result().is_err() || version < OLDEST_DRIVER {
            return Err(format!("the NVIDIA driver serves {text}; install one for CUDA 12.8 or later"));
        }
        Ok(Library { path: mapped("cuda"), version: text })
    })
}

pub fn nvrtc() -> Result<&'static Library, DeviceError> {
    static FOUND: OnceLock<Found> = OnceLock::new();
    once(&FOUND, || {
        let path = find("nvrtc", "cuda_nvrtc", "nvidia-cuda-nvrtc")?;
        // NVRTC opens its builtins by name when it first compiles, and has no path of its own to find them by.
        let is_builtins = |file: &PathBuf| file_name(file).starts_with("libnvrtc-builtins.so.");
        if let Some(builtins) = entries(path.parent().unwrap_or(&path)).into_iter().find(is_builtins) {
            open(&builtins);
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is loaded, and the call only writes the two numbers.
        unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
        recent(path, major as usize, format!("{major}.{minor}"))
    })
}

pub fn cublas_lt() -> Result<&'static Library, DeviceError> {
    static FOUND: OnceLock<Found> = OnceLock::new();
    once(&FOUND, || {
        let path = find("cublasLt", "cublas", "nvidia-cublas")?;
        // SAFETY: the library is loaded, and the call takes nothing.
        let version = unsafe { cublaslt::sys::cublasLtGetVersion() };
        recent(
            path,
            version / 10_000,
            format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100),
        )
    })
}

/// Only a job of several processes needs it.
pub fn nccl() -> Result<&'static Library, DeviceError> {
    Ok(&found_nccl()?.0)
}

pub(super) fn nccl_api() -> Result<&'static Api, DeviceError> {
    Ok(&found_nccl()?.1)
}

fn found_nccl() -> Result<&'static (Library, Api), DeviceError> {
    const SONAME: &str = "libnccl.so.2";
    static FOUND: OnceLock<Result<(Library, Api), String>> = OnceLock::new();
    once(&FOUND, || {
        let mut names =
            std::iter::once(SONAME.into()).chain(folders("nccl").map(|folder| folder.join(SONAME)));
        // SAFETY: as in `open`.
        let library =
            names.find_map(|name: PathBuf| unsafe { libloading::Library::new(name.as_os_str()) }.ok());
        let library = library.ok_or(
            "libnccl is missing, and only several GPUs need it. Run `pip install nvidia-nccl-cu13` (or -cu12, as the \
             driver serves) in the active Python environment, or put libnccl.so.2 on LD_LIBRARY_PATH",
        )?;
        let path = mapped("nccl");
        let api = Api::of(library).ok().filter(|api| api.version() >= OLDEST_NCCL);
        let api = api.ok_or_else(|| {
            format!("{} is too old; put NCCL 2.18 or later before it on LD_LIBRARY_PATH", path.display())
        })?;
        let version = api.version();
        let version = format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100);
        Ok((Library { path, version }, api))
    })
}

fn recent(path: PathBuf, major: usize, version: String) -> Found {
    if major < 12 {
        return Err(format!(
            "{} is version {version}; put 12 or later before it on LD_LIBRARY_PATH",
            path.display()
        ));
    }
    Ok(Library { path, version })
}

/// Loads a library for good.
fn open(name: &Path) -> bool {
    // SAFETY: these are NVIDIA's libraries, whose initialisers have no preconditions.
    unsafe { libloading::Library::new(name.as_os_str()) }.map(std::mem::forget).is_ok()
}

/// Loads the library that cudarc will pick for `stem`, and returns its file.
fn find(stem: &str, wheel_folder: &str, wheel: &str) -> Result<PathBuf, String> {
    let sonames = [13, 12].map(|major| format!("lib{stem}.so.{major}"));
    let in_folders =
        || folders(wheel_folder).any(|folder| sonames.iter().any(|soname| open(&folder.join(soname))));
    if cudarc::get_lib_name_candidates(stem).iter().any(|name| open(name.as_ref())) || in_folders() {
        return Ok(mapped(stem));
    }
    Err(format!(
        "lib{stem} is missing. Run `pip install {wheel}` in the active Python environment, or install the CUDA \
         toolkit and set CUDA_HOME"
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
