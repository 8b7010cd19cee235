//! The one device allocation. Its addresses are reserved apart from its memory, so that the memory can go and come back
//! under the graphs and descriptors that hold them. Offsets past its end are those of the plan's host memory.

use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use rayon::prelude::*;

use super::driver::{Gpu, copy};
use super::transfer::Pinned;
use crate::device::backend::{DeviceError, ExternalBuffer, external_address};

pub struct Arena {
    pub address: u64,
    pub bytes: u64,
    /// Good for as long as they are here, as `Backend::set_external` demands.
    pub external: Vec<ExternalBuffer>,
    /// The plan's host memory, which kernels can address too.
    beyond: Option<Pinned>,
    /// None on a device that has no virtual memory, such as some vGPUs.
    pages: Option<Pages>,
    /// The ranges that `host` holds end to end, while the arena has no memory.
    offloaded: Option<Vec<Range<u64>>>,
    /// It stays for the next offload, since pinning takes longer than copying.
    host: Option<Pinned>,
}

struct Pages {
    properties: sys::CUmemAllocationProp,
    page_bytes: u64,
    /// The offsets that have memory unless the arena is offloaded, up to the end of the reserved addresses.
    range: Range<u64>,
    mapped: bool,
}

impl Pages {
    fn of(gpu: &Gpu, bytes: u64) -> Result<Option<Self>, DeviceError> {
        let context = gpu.stream.context();
        if context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? == 0 {
            return Ok(None);
        }
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: context.cu_device(),
            },
            win32HandleMetaData: null_mut(),
            allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: 0,
                usage: 0,
                reserved: [0; 4],
            },
        };
        let (mut page, kind) =
            (0, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
        // SAFETY: the call only writes `page`.
        unsafe { sys::cuMemGetAllocationGranularity(&mut page, &properties, kind) }.result()?;
        let page_bytes = page.max(1) as u64;
        Ok(Some(Pages {
            properties,
            page_bytes,
            range: 0..bytes.max(1).next_multiple_of(page_bytes),
            mapped: false,
        }))
    }

    fn span(&self, address: u64) -> (u64, usize) {
        (address + self.range.start, (self.range.end - self.range.start) as usize)
    }

    fn map(&mut self, address: u64) -> Result<(), DriverError> {
        let ((start, bytes), mut memory) = (self.span(address), 0);
        let access = sys::CUmemAccessDesc {
            location: self.properties.location,
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the addresses are reserved and unmapped. The mapping keeps the memory alive once its handle is released.
        unsafe {
            sys::cuMemCreate(&mut memory, bytes, &self.properties, 0).result()?;
            let mapped = sys::cuMemMap(start, bytes, 0, memory, 0).result();
            sys::cuMemRelease(memory);
            mapped?;
            sys::cuMemSetAccess(start, bytes, &access, 1)
                .result()
                .inspect_err(|_| _ = sys::cuMemUnmap(start, bytes))?;
        }
        self.mapped = true;
        Ok(())
    }

    /// No work may be using the memory.
    fn unmap(&mut self, address: u64) -> Result<(), DriverError> {
        let (start, bytes) = self.span(address);
        if std::mem::take(&mut self.mapped) {
            // SAFETY: this is the whole of one mapping.
            unsafe { sys::cuMemUnmap(start, bytes) }.result()
        } else {
            Ok(())
        }
    }
}

impl Arena {
    pub fn allocate(gpu: &Gpu, bytes: u64, host_bytes: u64) -> Result<Self, DeviceError> {
        let beyond = (host_bytes > 0).then(|| Pinned::new(host_bytes as usize)).transpose()?;
        if let Some(&Pinned { start, bytes }) = beyond.as_ref() {
            // SAFETY: nothing else has the memory yet.
            unsafe { std::slice::from_raw_parts_mut(start, bytes) }
                .par_chunks_mut(1 << 24)
                .for_each(|part| part.fill(0));
        }
        let (pages, mut address) = (Pages::of(gpu, bytes)?, 0);
        // SAFETY: either call only writes `address`.
        let status = unsafe {
            match &pages {
                Some(pages) => sys::cuMemAddressReserve(
                    &mut address,
                    pages.range.end as usize,
                    pages.page_bytes as usize,
                    0,
                    0,
                ),
                None => sys::cuMemAlloc_v2(&mut address, bytes as usize),
            }
        };
        status.result().map_err(|error| shortage(gpu, bytes, error))?;
        let mut arena =
            Arena { address, bytes, external: Vec::new(), beyond, pages, offloaded: None, host: None };
        arena.map(gpu).map(|()| arena)
    }

    fn map(&mut self, gpu: &Gpu) -> Result<(), DeviceError> {
        let Some(pages) = self.pages.as_mut().filter(|pages| !pages.mapped) else { return Ok(()) };
        pages.map(self.address).map_err(|error| shortage(gpu, self.bytes - pages.range.start, error))
    }

    fn first(&self) -> u64 {
        self.pages.as_ref().map_or(0, |pages| pages.range.start)
    }

    /// The address of a range, if it lies in an external buffer or inside.
    pub fn range(&self, offset: u64, bytes: u64) -> Result<u64, DeviceError> {
        let host_bytes = self.beyond.as_ref().map_or(0, |host| host.bytes as u64);
        let limit = self.bytes + if offset < self.bytes { 0 } else { host_bytes };
        let inside = offset >= self.first() && offset.checked_add(bytes).is_some_and(|end| end <= limit);
        external_address(&self.external, offset, bytes)
            .or(inside.then(|| self.own_address(offset)))
            .ok_or_else(|| {
                DeviceError::Failed(format!(
                    "{bytes} bytes at {offset} lie outside the arena of {}",
                    self.bytes
                ))
            })
    }

    /// Of an operand that the verifier has placed.
    pub fn address_of(&self, offset: u64) -> u64 {
        external_address(&self.external, offset, 0).unwrap_or(self.own_address(offset))
    }

    fn own_address(&self, offset: u64) -> u64 {
        let on_host = self.beyond.as_ref().zip(offset.checked_sub(self.bytes));
        on_host.map_or(self.address + offset, |(host, within)| host.start as u64 + within)
    }

    pub fn fill(&self, gpu: &Gpu, offset: u64, bytes: u64, value: u8) -> Result<(), DeviceError> {
        let address = self.range(offset, bytes)?;
        // SAFETY: the range lies in the arena.
        Ok(unsafe { sys::cuMemsetD8Async(address, value, bytes as usize, gpu.stream.cu_stream()) }
            .result()?)
    }

    pub fn copy(&self, gpu: &Gpu, from: u64, to: u64, bytes: u64) -> Result<(), DeviceError> {
        let (from, to) = (self.range(from, bytes)?, self.range(to, bytes)?);
        // SAFETY: both ranges lie in the arena.
        unsafe { copy(&gpu.stream, from, to, bytes) }
    }

    /// Repeats the first `bytes` over the whole arena.
    pub fn repeat(&self, gpu: &Gpu, mut bytes: u64) -> Result<(), DeviceError> {
        while 0 < bytes && bytes < self.bytes {
            let more = bytes.min(self.bytes - bytes);
            self.copy(gpu, 0, bytes, more)?;
            bytes += more;
        }
        Ok(())
    }

    /// How much of the arena the driver reports as allocated. The rest of its last page is not counted.
    pub fn allocated_bytes(&self) -> Result<u64, DeviceError> {
        let mut bytes = 0;
        if self.pages.as_ref().is_none_or(|pages| pages.mapped) {
            // SAFETY: the call only writes `bytes`.
            unsafe { sys::cuMemGetAddressRange_v2(null_mut(), &mut bytes, self.address + self.first()) }
                .result()?;
        }
        Ok((bytes as u64).min(self.bytes - self.first()))
    }

    /// As `Backend::offload`, once the GPU's stream has been made to follow all others.
    pub fn offload(&mut self, gpu: &Gpu, kept: &[Range<u64>]) -> Result<(), DeviceError> {
        if self.pages.is_none() {
            return Err(DeviceError::Unavailable(format!(
                "this {} has no virtual memory, which offloading needs",
                gpu.name
            )));
        }
        if self.offloaded.is_none() {
            let bytes = kept.iter().map(|range| (range.end - range.start) as usize).sum::<usize>();
            self.host.take_if(|host| host.bytes < bytes);
            if self.host.is_none() {
                self.host = Some(Pinned::new(bytes)?);
            }
            self.transfer(gpu, kept, true)?;
            self.offloaded = Some(kept.into());
        }
        Ok(self.pages.iter_mut().try_for_each(|pages| pages.unmap(self.address))?)
    }

    pub fn reload(&mut self, gpu: &Gpu) -> Result<(), DeviceError> {
        let Some(kept) = self.offloaded.clone() else { return Ok(()) };
        self.map(gpu)?;
        self.fill(gpu, self.first(), self.bytes - self.first(), 0)?;
        self.transfer(gpu, &kept, false)?;
        self.offloaded = None;
        Ok(())
    }

    /// Copies each range to its place in `host`, which holds them all, or back, and waits for the stream.
    fn transfer(&self, gpu: &Gpu, ranges: &[Range<u64>], leaves: bool) -> Result<(), DeviceError> {
        let mut host = self.host.as_ref().map_or(0, |host| host.start as u64);
        for Range { start, end } in ranges {
            let device = self.range(*start, end - start)?;
            let (from, to) = if leaves { (device, host) } else { (host, device) };
            // SAFETY: both belong to the arena.
            unsafe { copy(&gpu.stream, from, to, end - start) }?;
            host += end - start;
        }
        Ok(gpu.stream.synchronize()?)
    }

    /// As `Backend::vacate`.
    pub fn vacate(&mut self, gpu: &Gpu, bytes: u64) -> Result<(), DeviceError> {
        let Some(pages) = &mut self.pages else { return Ok(()) };
        gpu.stream.synchronize()?;
        pages.unmap(self.address)?;
        pages.range.start = bytes.min(self.bytes - 1) / pages.page_bytes * pages.page_bytes;
        self.map(gpu)?;
        self.fill(gpu, self.first(), self.bytes - self.first(), 0)
    }
}

fn shortage(gpu: &Gpu, needed: u64, error: DriverError) -> DeviceError {
    match (error.0, gpu.memory()) {
        (sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY, Ok((available, _))) => DeviceError::OutOfMemory {
            device: gpu.name.clone(),
            needed,
            available,
            limit: crate::base::host_memory::Limit::Hardware,
        },
        _ => error.into(),
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the memory and the addresses are ours, and no work that uses them outlasts the wait.
        unsafe {
            sys::cuCtxSynchronize();
            match &mut self.pages {
                Some(pages) => {
                    let _ = pages.unmap(self.address);
                    sys::cuMemAddressFree(self.address, pages.range.end as usize)
                }
                None => sys::cuMemFree_v2(self.address),
            };
        }
    }
}
