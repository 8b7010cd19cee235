//! Lists the files of `library/`, so that a new one needs no Rust.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=library");
    let mut entries = String::new();
    for folder in ["", "families/"] {
        let files = fs::read_dir(Path::new("library").join(folder))?.map(|entry| Ok(entry?.file_name()));
        let files: Vec<_> = files.collect::<io::Result<_>>()?;
        let mut names: Vec<_> = files.iter().filter_map(|file| file.to_str()?.strip_suffix(".sw")).collect();
        names.sort();
        for name in names {
            let path = format!("concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/library/{folder}{name}.sw\")");
            entries += &format!("(\"{folder}{name}\", include_str!({path})),");
        }
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("library.rs"), format!("&[{entries}]"))
}
