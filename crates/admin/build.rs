//! Lists the dashboard's files, so that they are built into the binary.

use std::path::Path;
use std::{env, fs};

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=dashboard");
    let mut entries = vec![];
    for path in fs::read_dir(fs::canonicalize("dashboard")?)?.flatten().map(|entry| entry.path()) {
        if path
            .extension()
            .is_some_and(|kind| ["html", "css", "js", "svg"].iter().any(|known| kind == *known))
        {
            entries.push(format!("({:?}, include_bytes!({path:?}))", path.file_name().unwrap_or_default()));
        }
    }
    entries.sort();
    let out = env::var_os("OUT_DIR").expect("Cargo sets it");
    fs::write(Path::new(&out).join("dashboard.rs"), format!("&[{}]", entries.join(", ")))
}
