//! Lists the built kernels, which `cargo xtask build-ptx` writes, so that the library can embed them.
//!
//! The test suite runs the same script on a folder of its own.

use std::{collections::BTreeMap, env, fs, io, path::PathBuf};

/// Names the folder of the kernels that only the `experiments` feature embeds.
const EXTRA_KERNELS: &str = "FERROFLASH_EXTRA_KERNELS";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut folders = vec![PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("kernels")];
    if env::var_os("CARGO_FEATURE_EXPERIMENTS").is_some() {
        println!("cargo::rerun-if-env-changed={EXTRA_KERNELS}");
        folders.extend(env::var_os(EXTRA_KERNELS).map(PathBuf::from));
    }

    let mut images = BTreeMap::new();
    for folder in folders {
        println!("cargo::rerun-if-changed={}", folder.display());
        let unreadable = |error: io::Error| format!("cannot read {}: {error}", folder.display());
        for entry in fs::read_dir(&folder).map_err(unreadable)? {
            let path = std::path::absolute(entry?.path())?;
            let file = path.file_name().and_then(|file| file.to_str()).unwrap_or_default();
            let (name, kind, base) = match *file.split('.').collect::<Vec<_>>() {
                [name, kind, "zst"] => (name, kind, None),
                [name, kind, from, "zst"] => (name, kind, from.strip_prefix("from-")),
                _ => continue,
            };
            let image = format!(
                "Image {{ kernel: {name:?}, kind: {kind:?}, base: {base:?}, frame: include_bytes!({path:?}) }},\n"
            );
            images.insert((name.to_owned(), kind.to_owned()), image);
        }
    }

    let images: String = images.into_values().collect();
    let source = format!("pub(crate) static IMAGES: &[Image] = &[\n{images}];\n");
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("kernels.rs"), source)?;
    Ok(())
}
