//! GEMMs through cuBLASLt, summed in FP32 unless the plan says `fast`. It is column-major, so it computes the transposed product.

use std::ffi::c_void;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Desc, cublasLtMatmulPreferenceAttributes_t as Pref,
};
use shardwright_plan::op::{Matmul, Scales, Scaling};
use shardwright_plan::{DType, Tensor};

use super::driver::Gpu;
use super::libraries;
use crate::device::backend::DeviceError;

/// How many of the library's suggestions tuning compares.
const CANDIDATES: usize = 12;

/// The mode and the pointer of the scales of our `a`, which is the library's B, and of our `b`.
const SCALES: [(Desc, Desc); 2] = [
    (Desc::CUBLASLT_MATMUL_DESC_B_SCALE_MODE, Desc::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER),
    (Desc::CUBLASLT_MATMUL_DESC_A_SCALE_MODE, Desc::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER),
];

impl From<CublasError> for DeviceError {
    fn from(error: CublasError) -> Self {
        DeviceError::Failed(format!("cuBLASLt failed: {:?}", error.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Matrix {
    dtype: DType,
    rows: u64,
    cols: u64,
    stride: u64,
}

/// All of a product that the choice of algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// a, b, what is added, and the result.
    matrices: [Matrix; 4],
    transposes: [bool; 2],
    adds: bool,
    bias: bool,
    /// Of FP8 operands.
    scalings: Option<[Scaling; 2]>,
    fast: bool,
    alignment: u32,
    /// Where it is not to use all.
    multiprocessors: Option<u32>,
}

impl Shape {
    pub fn of(matmul: &Matmul, multiprocessors: Option<u32>) -> Self {
        let tensors = [matmul.a, matmul.b, matmul.addend.unwrap_or(matmul.out), matmul.out];
        let offsets = tensors
            .iter()
            .chain(&matmul.bias)
            .map(|tensor| tensor.offset | (tensor.stride * tensor.dtype.bytes()));
        Shape {
            matrices: tensors.map(|Tensor { dtype, rows, cols, stride, .. }| Matrix {
                dtype,
                rows,
                cols,
                stride,
            }),
            transposes: [matmul.transpose_a, matmul.transpose_b],
            adds: matmul.accumulate || matmul.addend.is_some(),
            bias: matmul.bias.is_some(),
            scalings: matmul.scales.as_ref().map(|scales| scales.scalings),
            fast: matmul.scales.as_ref().is_some_and(|scales| scales.fast),
            alignment: 1 << offsets.fold(16, |all, offset| all | offset).trailing_zeros(),
            multiprocessors,
        }
    }

    pub fn flops(&self) -> f64 {
        let [a, _, _, out] = self.matrices;
        2.0 * a.rows as f64 * a.cols as f64 * out.cols as f64
    }
}

pub struct Blas {
    handle: sys::cublasLtHandle_t,
    pub workspace: u64,
    pub workspace_bytes: u64,
}

impl Blas {
    pub fn new(workspace: u64, workspace_bytes: u64) -> Result<Self, DeviceError> {
        libraries::cublas_lt()?;
        Ok(Blas { handle: result::create_handle()?, workspace, workspace_bytes })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { sys::cublasLtDestroy(self.handle) };
    }
}

pub struct Gemm {
    description: sys::cublasLtMatmulDesc_t,
    layouts: Vec<sys::cublasLtMatrixLayout_t>,
    adds: bool,
    /// In the library's order of preference.
    pub algorithms: Vec<sys::cublasLtMatmulAlgo_t>,
    pub chosen: usize,
}

impl Gemm {
    pub fn new(blas: &Blas, shape: &Shape) -> Result<Self, DeviceError> {
        let description = result::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cudaDataType::CUDA_R_32F,
        )?;
        let mut gemm =
            Gemm { description, layouts: Vec::new(), adds: shape.adds, algorithms: Vec::new(), chosen: 0 };
        for Matrix { dtype, rows, cols, stride } in shape.matrices {
            let dtype = match dtype {
                DType::F32 => sys::cudaDataType::CUDA_R_32F,
                DType::Bf16 => sys::cudaDataType::CUDA_R_16BF,
                DType::I32 => sys::cudaDataType::CUDA_R_32I,
                DType::E4m3 => sys::cudaDataType::CUDA_R_8F_E4M3,
                DType::E5m2 => sys::cudaDataType::CUDA_R_8F_E5M2,
            };
            gemm.layouts.push(result::create_matrix_layout(dtype, cols, rows, stride as i64)?);
        }
        gemm.set(Desc::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(shape.transposes[1]))?;
        gemm.set(Desc::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(shape.transposes[0]))?;
        if shape.bias {
            gemm.set(Desc::CUBLASLT_MATMUL_DESC_EPILOGUE, sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS)?;
            // Only its alignment matters until the launch sets the real one.
            gemm.set(Desc::CUBLASLT_MATMUL_DESC_BIAS_POINTER, 256 + u64::from(shape.alignment))?;
        }
        for (scaling, (mode, pointer)) in shape.scalings.into_iter().flatten().zip(SCALES) {
            use sys::cublasLtMatmulMatrixScale_t::*;
            let kind = match scaling {
                // It is the default, and before 12.8 there is no mode to set.
                Scaling::Tensor => None,
                Scaling::Runs128 => Some(CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F),
                Scaling::Tiles => Some(CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F),
                Scaling::Runs32 => Some(CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0),
            };
            if let Some(kind) = kind {
                libraries::block_scales()?;
                gemm.set(mode, kind)?;
            }
            gemm.set(pointer, 256u64)?;
        }
        if let Some(count) = shape.multiprocessors {
            gemm.set(Desc::CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, count as i32)?;
        }
        if shape.fast {
            gemm.set(Desc::CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1i8)?;
        }
        gemm.algorithms = gemm.suggestions(blas, shape)?;
        if gemm.algorithms.is_empty() {
            let cap = blas.workspace_bytes;
            return Err(DeviceError::Failed(format!(
                "cuBLASLt has no algorithm within {cap} bytes for {shape:?}"
            )));
        }
        Ok(gemm)
    }

    fn set<T>(&self, attribute: Desc, value: T) -> Result<(), CublasError> {
        // SAFETY: the library copies `size_of::<T>()` bytes, and refuses a size that is not the attribute's.
        unsafe {
            result::set_matmul_desc_attribute(
                self.description,
                attribute,
                (&raw const value).cast(),
                size_of::<T>(),
            )
        }
    }

    fn suggestions(&self, blas: &Blas, shape: &Shape) -> Result<Vec<sys::cublasLtMatmulAlgo_t>, CublasError> {
        let preference = result::create_matmul_pref()?;
        let prefer = |attribute, value: &[u8]| {
            // SAFETY: as in `set`.
            unsafe {
                result::set_matmul_pref_attribute(preference, attribute, value.as_ptr().cast(), value.len())
            }
        };
        let ask = || {
            prefer(Pref::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &blas.workspace_bytes.to_ne_bytes())?;
            // Split sums are added in FP32, which most schemes do only if the result has that type.
            let in_fp32 = match shape.matrices[3].dtype {
                DType::F32 => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_MASK,
                DType::Bf16 | DType::I32 | DType::E4m3 | DType::E5m2 => {
                    sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
                }
            } as u32;
            prefer(Pref::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &in_fp32.to_ne_bytes())?;
            for operand in [
                Pref::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                Pref::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                Pref::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                Pref::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                prefer(operand, &shape.alignment.to_ne_bytes())?;
            }
            let (mut found, mut count) = (Vec::with_capacity(CANDIDATES), 0);
            let (l, most) = (&self.layouts, CANDIDATES as i32);
            // SAFETY: the library fills `count` entries, at most the capacity that it is told of.
            unsafe {
                sys::cublasLtMatmulAlgoGetHeuristic(
                    blas.handle,
                    self.description,
                    l[1],
                    l[0],
                    l[2],
                    l[3],
                    preference,
                    most,
                    found.as_mut_ptr(),
                    &mut count,
                )
                .result()?;
                found.set_len(count as usize);
            }
            Ok(found.iter().map(|found| found.algo).collect())
        };
        let algorithms = ask();
        // SAFETY: the preference is ours, and no longer used.
        unsafe { result::destroy_matmul_pref(preference) }?;
        algorithms
    }

    /// # Safety
    /// `matmul` must have this GEMM's shape, and `address` must place its operands in live device memory.
    pub unsafe fn launch(
        &self,
        blas: &Blas,
        gpu: &Gpu,
        matmul: &Matmul,
        address: impl Fn(&Tensor) -> u64,
    ) -> Result<(), DeviceError> {
        if let Some(bias) = &matmul.bias {
            self.set(Desc::CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(bias))?;
        }
        let factors =
            |own: &Scales| own.packed.map_or([own.a_factors, own.b_factors], |room| own.packed_factors(room));
        for (factors, (_, pointer)) in matmul.scales.iter().flat_map(factors).zip(SCALES) {
            self.set(pointer, address(&factors))?;
        }
        let at = |tensor: &Tensor| address(tensor) as *mut c_void;
        let (one, beta) = (1f32, f32::from(u8::from(self.adds)));
        let (l, added) = (&self.layouts, matmul.addend.as_ref().unwrap_or(&matmul.out));
        // SAFETY: the caller's promise; the workspace is a region of the arena that nothing else uses.
        let status = unsafe {
            sys::cublasLtMatmul(
                blas.handle,
                self.description,
                (&raw const one).cast(),
                at(&matmul.b),
                l[1],
                at(&matmul.a),
                l[0],
                (&raw const beta).cast(),
                at(added),
                l[2],
                at(&matmul.out),
                l[3],
                &self.algorithms[self.chosen],
                blas.workspace as *mut c_void,
                blas.workspace_bytes as usize,
                gpu.stream.cu_stream().cast(),
            )
        };
        Ok(status.result()?)
    }
}

impl Drop for Gemm {
    fn drop(&mut self) {
        // SAFETY: the descriptors are ours, and launches copy what they need of them.
        unsafe {
            for &layout in &self.layouts {
                sys::cublasLtMatrixLayoutDestroy(layout);
            }
            sys::cublasLtMatmulDescDestroy(self.description);
        }
    }
}
