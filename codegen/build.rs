//! Lists the templates in the folders of `src/`. Templates include each other by their file names.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src");
    let mut entries = Vec::new();
    for folder in fs::read_dir(env::current_dir()?.join("src"))? {
        for file in fs::read_dir(folder?.path()).into_iter().flatten() {
            let (path, name) = file.map(|file| (file.path(), file.file_name()))?;
            if path.extension().is_some_and(|ending| ending == "tera") {
                entries.push(format!("({name:?}, include_str!({path:?}))"));
            }
        }
    }
    entries.sort();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("templates.rs"), format!("&[{}]", entries.join(",")))
}
