//! A plan's CUDA C++ to machine code, with NVRTC. Needs no GPU.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};
use rayon::prelude::*;
use shardwright_plan::cuda::{Kernel, Table};

use super::{libraries, stalls};
use crate::base::cache::Cache;
use crate::device::backend::DeviceError;

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, and the assembler's account of registers and spills.
    pub log: String,
}

fn flags(capability: u32) -> Vec<String> {
    // Warning 177 is for unused constants, which shared headers have. Warpgroup MMA exists on 9.0 alone, behind a target of its own.
    let suffix = if capability == 90 { "a" } else { "" };
    vec![
        format!("--gpu-architecture=sm_{capability}{suffix}"),
        "--std=c++17".into(),
        "--diag-suppress=177".into(),
        "--ptxas-options=-v".into(),
    ]
}

pub fn compile(table: &Table, kernel: &Kernel) -> Result<Compiled, DeviceError> {
    libraries::nvrtc()?;
    let failed = |why: String| DeviceError::Failed(format!("NVRTC cannot compile {}: {why}", kernel.entry));
    let source = CString::new(format!("{}\n#line 1\n{}", table.prelude, kernel.source))
        .map_err(|e| failed(e.to_string()))?;
    let program = result::create_program(&source, None).map_err(|e| failed(e.to_string()))?;
    // SAFETY: `program` lives until the last call, `source` outlives it, and each buffer has the size that NVRTC gave.
    unsafe {
        let status = result::compile_program(program, &flags(table.capability));
        let log = result::get_program_log(program)
            .map(|log| CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned());
        let cubin = status.and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        });
        result::destroy_program(program).map_err(|e| failed(e.to_string()))?;
        let log = log.unwrap_or_default();
        match cubin {
            Ok(cubin) => Ok(Compiled { cubin, log }),
            Err(error) => Err(failed(format!("{error}\n{log}"))),
        }
    }
}

/// The machine code of every kernel: from the cache, or compiled on all cores.
pub fn compile_all(table: &Table, cache: &Cache) -> Result<Vec<Vec<u8>>, DeviceError> {
    let compiler = libraries::nvrtc()?;
    let common = format!("{compiler:?} {:?}\n{}", flags(table.capability), table.prelude);
    let one = |kernel: &Kernel| {
        let key = format!("{common}\n{}", kernel.source);
        let mut cubin = match cache.get(&key) {
            Some(cubin) => cubin,
            None => {
                let cubin = compile(table, kernel)?.cubin;
                cache.put(&key, &cubin)?;
                cubin
            }
        };
        stalls::mend(&mut cubin);
        Ok(cubin)
    };
    table.kernels.par_iter().with_max_len(1).map(one).collect()
}
