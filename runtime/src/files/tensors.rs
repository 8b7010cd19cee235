//! Memory-mapped safetensors files, single or sharded, seen as one set of named tensors; and a writer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use crate::files::checksum::Checksum;
use crate::files::disk::read_json;
use crate::files::folder::ModelFolder;
use crate::files::names::{ADAPTER_CONFIG, is_file_name};
use crate::{Error, Result};

pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

#[derive(Default)]
pub(crate) struct TensorFiles {
    /// Each file, and where its data starts.
    files: Vec<(PathBuf, Mmap, usize)>,
    tensors: BTreeMap<String, (usize, TensorInfo)>,
    /// Those that `split_experts` has replaced. They can be read, and are not among the `names`.
    stacks: BTreeMap<String, (usize, TensorInfo)>,
}

/// A tensor as its file has it: row-major, little-endian, and not always aligned.
#[derive(Clone, Copy)]
pub(crate) struct StoredTensor<'a> {
    pub(crate) dtype: Dtype,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a [u8],
}

impl TensorFiles {
    /// The weights of a Hugging Face model.
    pub(crate) fn of_model(folder: &ModelFolder) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if let Some(path) = folder.file(SINGLE)? {
            return Self::open([path]).map(Self::split_experts);
        }
        let Some(index) = folder.file(INDEX)? else {
            if folder.file(ADAPTER_CONFIG)?.is_some() {
                return Err(folder
                    .error("this is an adapter; name its base model as the weights, and it as the adapter"));
            }
            return Err(folder.error(format!(
                "the model has neither {SINGLE} nor {INDEX}; \
                 transformers' save_pretrained converts other formats to safetensors"
            )));
        };
        let Index { weight_map } = read_json(&index)?;
        let shards: BTreeSet<&String> = weight_map.values().collect();
        if let Some(shard) = shards.iter().find(|shard| !is_file_name(shard)) {
            return Err(Error::file(&index, format!("`{shard}` is not a file in the index's own folder")));
        }
        let paths: Vec<_> = shards.iter().map(|shard| folder.required(shard)).collect::<Result<_>>()?;
        let files = Self::open(paths)?;
        match weight_map.iter().find(|(name, _)| files.get(name).is_none()) {
            Some((name, shard)) => {
                Err(Error::file(&index, format!("`{name}` is listed, but not in {shard}")))
            }
            None => Ok(files.split_experts()),
        }
    }

    /// transformers 5 holds a layer's experts in two tensors, and may save them so: `[experts, gate and up, in]` and
    /// `[experts, out, in]`. Each matrix in them gets the name that it has in other files.
    fn split_experts(mut self) -> Self {
        for (name, (file, info)) in self.tensors.clone() {
            let (Some((stem, leaf)), &[experts, rows, cols]) =
                (name.rsplit_once(".experts."), &info.shape[..])
            else {
                continue;
            };
            let sides: &[_] = match leaf {
                "gate_up_proj" if rows % 2 == 0 => &["gate_proj", "up_proj"],
                "down_proj" => &["down_proj"],
                _ => continue,
            };
            let bytes = rows / sides.len() * cols * info.dtype.bitsize() / 8;
            let matrices = (0..experts).flat_map(|expert| sides.iter().map(move |side| (expert, side)));
            for (at, (expert, side)) in matrices.enumerate().take_while(|_| bytes > 0) {
                let (start, shape) = (info.data_offsets.0 + at * bytes, vec![rows / sides.len(), cols]);
                let matrix = TensorInfo { dtype: info.dtype, shape, data_offsets: (start, start + bytes) };
                self.tensors.insert(format!("{stem}.experts.{expert}.{side}.weight"), (file, matrix));
            }
            self.stacks.extend(self.tensors.remove_entry(&name));
        }
        self
    }

    /// The tensor of all the experts that one of their matrices was cut from.
    pub(crate) fn stack_of(&self, name: &str) -> Option<String> {
        let (stem, matrix) = name.rsplit_once(".experts.")?;
        let stack = format!(
            "{stem}.experts.{}",
            if matrix.ends_with(".down_proj.weight") { "down_proj" } else { "gate_up_proj" }
        );
        self.stacks.contains_key(&stack).then_some(stack)
    }

    pub(crate) fn open(paths: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let mut all = Self::default();
        for path in paths {
            let map = map(&path)?;
            let (header_bytes, header) = SafeTensors::read_metadata(&map).map_err(|cause| {
                Error::file(
                    &path,
                    match map.starts_with(b"version https://git-lfs") {
                        true => "this is a Git LFS pointer; `git lfs pull` fetches the tensors".into(),
                        false => format!("not a whole safetensors file ({cause})"),
                    },
                )
            })?;
            for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
                if let Some((other, _)) = all.tensors.insert(name.clone(), (all.files.len(), info.clone())) {
                    let other = all.files[other].0.display();
                    return Err(Error::file(&path, format!("`{name}` is also in {other}")));
                }
            }
            all.files.push((path, map, size_of::<u64>() + header_bytes));
        }
        Ok(all)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(crate) fn get(&self, name: &str) -> Option<StoredTensor<'_>> {
        let (file, info) = self.tensors.get(name).or(self.stacks.get(name))?;
        let (_, map, data) = &self.files[*file];
        let bytes = &map[data + info.data_offsets.0..data + info.data_offsets.1];
        Some(StoredTensor { dtype: info.dtype, shape: &info.shape, bytes })
    }
}

impl StoredTensor<'_> {
    /// What keeps this tensor from being read as one of `shape`.
    pub(crate) fn fault(&self, name: &str, shape: &[usize]) -> Option<String> {
        if self.shape != shape {
            return Some(format!("`{name}` has shape {:?}, but the plan needs {shape:?}", self.shape));
        }
        let readable = matches!(self.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16);
        (!readable).then(|| format!("`{name}` is {:?}, but only F32, BF16 and F16 load", self.dtype))
    }

    /// Fills `out` with the elements from `first` on.
    pub(crate) fn read(&self, first: usize, out: &mut [f32]) {
        let size = self.dtype.bitsize() / 8;
        let bytes = &self.bytes[first * size..(first + out.len()) * size];
        let halves = || bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair));
        match self.dtype {
            Dtype::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            Dtype::BF16 => out.iter_mut().zip(halves()).for_each(|(x, y)| *x = bf16::from_bits(y).to_f32()),
            Dtype::F16 => match bytemuck::try_cast_slice::<_, f16>(bytes) {
                Ok(aligned) => aligned.convert_to_f32_slice(out),
                Err(_) => out.iter_mut().zip(halves()).for_each(|(x, y)| *x = f16::from_bits(y).to_f32()),
            },
            other => unreachable!("callers refuse {other:?} tensors first"),
        }
    }
}

/// Writes a safetensors file a piece at a time, so that no copy of the whole is held.
pub(crate) struct TensorWriter {
    path: PathBuf,
    file: BufWriter<File>,
    bytes: u64,
    hasher: crc32fast::Hasher,
}

impl TensorWriter {
    /// The bytes of `tensors` are to follow, in this order.
    pub(crate) fn create(
        path: PathBuf,
        tensors: impl IntoIterator<Item = (String, Dtype, Vec<usize>)>,
    ) -> Result<Self> {
        Self::with_metadata(path, tensors, &[])
    }

    pub(crate) fn with_metadata(
        path: PathBuf,
        tensors: impl IntoIterator<Item = (String, Dtype, Vec<usize>)>,
        metadata: &[(&str, &str)],
    ) -> Result<Self> {
        let mut end = 0;
        let infos = tensors.into_iter().map(|(name, dtype, shape)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
        });
        let header =
            Metadata::new(Some(Default::default()), infos.collect()).map_err(|e| Error::file(&path, e))?;
        let mut header = serde_json::to_value(&header).map_err(|cause| Error::file(&path, cause))?;
        // transformers looks for the first entry. The library's own map would give them in a random order.
        header["__metadata__"] = [("format", "pt")].iter().chain(metadata).copied().collect();
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');

        let file = BufWriter::new(File::create_new(&path).map_err(Error::io(&path))?);
        let mut writer = Self { path, file, bytes: 0, hasher: crc32fast::Hasher::new() };
        writer.write(&(header.len() as u64).to_le_bytes())?;
        writer.write(&header)?;
        Ok(writer)
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len() as u64;
        self.hasher.update(bytes);
        self.file.write_all(bytes).map_err(Error::io(&self.path))
    }

    /// Returns once the file is on the disk.
    pub(crate) fn finish(mut self) -> Result<Checksum> {
        self.file.flush().and_then(|()| self.file.get_ref().sync_all()).map_err(Error::io(&self.path))?;
        Ok(Checksum::new(self.bytes, self.hasher.finalize()))
    }
}

pub(crate) fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: the map is read-only, and its contents are treated as plain bytes. As with every reader of
    // safetensors, the file must not be truncated while it is loaded; the runtime only replaces files by rename.
    unsafe { Mmap::map(&file) }.map_err(Error::io(path))
}
