//! Which versions of NVIDIA's libraries work with the back end and with each other, and what to install otherwise.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The first with every call that the back end makes.
pub const OLDEST_DRIVER: Version = Version(12, 8);
/// cuBLASLt's first with scales for runs and tiles of 128.
pub const BLOCK_SCALES: Version = Version(12, 9);
/// The major versions of CUDA that the back end knows, the newest first.
const MAJORS: [u32; 2] = [13, 12];

pub struct CudaComponent {
    pub stem: &'static str,
    /// Under `nvidia` in pip's wheels for CUDA 12.
    pub folder: &'static str,
    pub oldest: Version,
    /// For each of `MAJORS`.
    wheels: [&'static str; 2],
}

pub const NVRTC: CudaComponent = CudaComponent {
    stem: "nvrtc",
    folder: "cuda_nvrtc",
    oldest: Version(12, 0),
    wheels: ["'nvidia-cuda-nvrtc==13.*'", "nvidia-cuda-nvrtc-cu12"],
};
pub const CUBLAS_LT: CudaComponent = CudaComponent {
    stem: "cublasLt",
    folder: "cublas",
    oldest: Version(12, 0),
    wheels: ["'nvidia-cublas==13.*'", "nvidia-cublas-cu12"],
};
/// Earlier versions have faults in attention that NVIDIA lists.
pub const CUDNN: CudaComponent = CudaComponent {
    stem: "cudnn",
    folder: "cudnn",
    oldest: Version(9, 11),
    wheels: ["nvidia-cudnn-cu13", "nvidia-cudnn-cu12"],
};
/// From 2.26, it keeps the kernels of several communicators in order.
pub const NCCL: CudaComponent = CudaComponent {
    stem: "nccl",
    folder: "nccl",
    oldest: Version(2, 26),
    wheels: ["nvidia-nccl-cu13", "nvidia-nccl-cu12"],
};

/// What the driver serves. Without one, kernels can still be compiled, by any NVRTC.
#[derive(Clone, Copy)]
pub struct Driver(pub Option<Version>);

impl Driver {
    /// It runs code of its own major version and of earlier ones.
    pub fn serves(self, major: u32) -> bool {
        self.0.is_none_or(|driver| major <= driver.0)
    }

    /// Those that it serves, and the others.
    pub fn majors(self) -> [Vec<u32>; 2] {
        MAJORS.into_iter().partition::<Vec<_>, _>(|&major| self.serves(major)).into()
    }

    pub fn install(self, part: &CudaComponent) -> String {
        let wheel = part.wheels[usize::from(!self.serves(MAJORS[0]))];
        format!("`pip install --upgrade {wheel}` in the active Python environment")
    }

    /// `cuda` is the major version that the library at `path` was built for.
    pub fn check(
        self,
        part: &CudaComponent,
        path: &str,
        version: Version,
        cuda: Option<u32>,
    ) -> Result<(), String> {
        let install = self.install(part);
        match (cuda.filter(|&major| !self.serves(major)), self.0) {
            (Some(major), Some(driver)) => Err(format!(
                "{path} is for CUDA {major}, and the driver serves CUDA {driver}. Update the driver; or take that \
                 library off the loader's path, and run {install}"
            )),
            _ => self.require(part, path, version, part.oldest),
        }
    }

    pub fn require(
        self,
        part: &CudaComponent,
        path: &str,
        version: Version,
        oldest: Version,
    ) -> Result<(), String> {
        if version >= oldest {
            return Ok(());
        }
        Err(format!(
            "{path} is version {version}, and {oldest} or later is needed. Run {}, or put a later one before it on \
             LD_LIBRARY_PATH",
            self.install(part)
        ))
    }
}

/// NCCL has no call that tells its CUDA, but its file holds a text such as `2.28.9+cuda13.0`.
pub fn cuda_of_nccl(file: &[u8], version: &str) -> Option<u32> {
    let mark = format!("{version}+cuda");
    let rest = &file[file.windows(mark.len()).position(|text| text == mark.as_bytes())? + mark.len()..];
    str::from_utf8(rest.split(|&byte| byte == b'.').next()?).ok()?.parse().ok()
}
