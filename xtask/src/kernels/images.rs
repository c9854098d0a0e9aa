//! Keeps a folder of compressed images in step with its kernels.
//!
//! An image is `NAME.KIND.zst`, or `NAME.KIND.from-BASE.zst` if it is a patch on the same folder's `BASE.KIND.zst`.
//! `host/build.rs` reads these names.

use super::patch;
use crate::cache;
use anyhow::Result;
use rayon::prelude::*;
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

/// One form of one kernel.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Image {
    pub kernel: String,
    /// `ptx` or `cubin`.
    pub kind: &'static str,
}

impl Image {
    /// What an f16 kernel is a patch on. No twin has a twin, so a change to one kernel reaches at most one other.
    fn twin(&self) -> Option<Self> {
        let words: Vec<&str> = self.kernel.split('_').map(|word| if word == "f16" { "bf16" } else { word }).collect();
        Some(Self { kernel: words.join("_"), kind: self.kind }).filter(|twin| twin != self)
    }

    fn path(&self, folder: &Path, base: Option<&Self>) -> PathBuf {
        let from = base.map(|base| format!(".from-{}", base.kernel)).unwrap_or_default();
        folder.join(format!("{}.{}{from}.zst", self.kernel, self.kind))
    }

    /// The files that may hold this image.
    fn paths(&self, folder: &Path) -> [PathBuf; 2] {
        [self.path(folder, None), self.path(folder, self.twin().as_ref())]
    }

    pub fn read(&self, folder: &Path) -> Option<Vec<u8>> {
        let [whole, patch] = self.paths(folder);
        decompress(&whole, &[]).or_else(|| decompress(&patch, &self.twin()?.read(folder)?))
    }
}

fn decompress(file: &Path, base: &[u8]) -> Option<Vec<u8>> {
    patch::decompress(&fs::read(file).ok()?, base).ok()
}

/// Makes `folder` hold `images` and no others, and returns what is still wrong. With `check`, it changes nothing.
///
/// An image without contents has not been built, and keeps those that it has. Its file changes if its base does.
pub fn update(folder: &Path, mut images: BTreeMap<Image, Option<Vec<u8>>>, check: bool) -> Result<Vec<String>> {
    images.par_iter_mut().for_each(|(image, contents)| *contents = contents.take().or_else(|| image.read(folder)));

    let mut stale = if folder.exists() { cache::files_under(folder)? } else { Vec::new() };
    stale.retain(|file| file.extension().is_some_and(|extension| extension == "zst"));
    let (mut changed, mut problems) = (Vec::new(), Vec::new());
    let problem = |file: &PathBuf, what: &str| format!("{} {what}; run `cargo xtask build-ptx`", file.display());
    for (image, contents) in &images {
        let Some(contents) = contents else {
            let damaged = stale.extract_if(.., |file| image.paths(folder).contains(file));
            problems.extend(damaged.map(|file| problem(&file, "cannot be decompressed")));
            continue;
        };
        let twin = image.twin().and_then(|twin| Some((images.get(&twin)?.as_deref()?, twin)));
        let (base, twin) = twin.unzip();
        let (file, base) = (image.path(folder, twin.as_ref()), base.unwrap_or_default());
        stale.retain(|other| *other != file);
        if decompress(&file, base).as_ref() != Some(contents) {
            changed.push((file, contents, base));
        }
    }

    if check {
        problems.extend(changed.iter().map(|(file, ..)| problem(file, "does not match the source")));
        problems.extend(stale.iter().map(|file| problem(file, "belongs to no kernel")));
        return Ok(problems);
    }
    // Compressing takes long. With all of it done first, an interruption is unlikely to part a patch from its base.
    let frames: Vec<_> = changed.par_iter().map(|(_, contents, base)| patch::compress(contents, base)).collect();
    fs::create_dir_all(folder)?;
    for ((file, ..), frame) in changed.iter().zip(frames) {
        let partial = file.with_extension("partial");
        fs::write(&partial, frame?)?;
        fs::rename(partial, file)?;
    }
    stale.iter().try_for_each(fs::remove_file)?;
    Ok(problems)
}

#[cfg(test)]
mod tests {
    use super::*;
    use tempfile::{TempDir, tempdir};

    const BASE: &str = "merge_bf16.ptx.zst";
    const PATCH: &str = "merge_f16.ptx.from-merge_bf16.zst";

    fn image(kernel: &str) -> Image {
        Image { kernel: kernel.to_owned(), kind: "ptx" }
    }

    /// Text that compresses badly, except as a patch on the same version.
    fn text(version: u32, kernel: &str) -> Vec<u8> {
        (0..500).map(|i| cache::key((version, i))).chain([kernel.to_owned()]).collect::<String>().into_bytes()
    }

    /// Builds those kernels that have a version.
    fn build(folder: &TempDir, kernels: &[(&str, Option<u32>)], check: bool) -> Vec<String> {
        let images = kernels.iter().map(|&(name, version)| (image(name), version.map(|version| text(version, name))));
        update(folder.path(), images.collect(), check).unwrap()
    }

    fn twins() -> TempDir {
        let folder = tempdir().unwrap();
        assert_eq!(build(&folder, &[("merge_bf16", Some(1)), ("merge_f16", Some(1))], false), [""; 0]);
        folder
    }

    fn files(folder: &TempDir) -> Vec<String> {
        let files = cache::files_under(folder.path()).unwrap();
        files.iter().map(|file| file.file_name().unwrap().to_string_lossy().into_owned()).collect()
    }

    #[test]
    fn a_twin_is_a_small_patch() {
        let folder = twins();
        assert_eq!(files(&folder), [BASE, PATCH]);
        assert!(folder.path().join(PATCH).metadata().unwrap().len() < 100);
        assert_eq!(build(&folder, &[("merge_bf16", Some(1)), ("merge_f16", Some(1))], true), [""; 0]);
    }

    #[test]
    fn a_twin_keeps_its_contents_when_its_base_changes_or_goes() {
        let folder = twins();
        assert_eq!(build(&folder, &[("merge_bf16", Some(2)), ("merge_f16", None)], false), [""; 0]);
        assert_eq!(image("merge_bf16").read(folder.path()), Some(text(2, "merge_bf16")));
        assert_eq!(image("merge_f16").read(folder.path()), Some(text(1, "merge_f16")));

        assert_eq!(build(&folder, &[("merge_f16", None)], false), [""; 0]);
        assert_eq!(files(&folder), ["merge_f16.ptx.zst"]);
        assert_eq!(image("merge_f16").read(folder.path()), Some(text(1, "merge_f16")));
    }

    #[test]
    fn a_check_reports_and_changes_nothing() {
        let folder = twins();
        let problems = build(&folder, &[("merge_bf16", Some(2))], true);
        assert!(problems.len() == 2 && problems[0].contains(BASE) && problems[1].contains(PATCH), "{problems:?}");
        assert_eq!(image("merge_f16").read(folder.path()), Some(text(1, "merge_f16")));
    }

    #[test]
    fn a_patch_on_another_base_is_reported_until_it_is_built() {
        let folder = twins();
        fs::write(folder.path().join(BASE), patch::compress(&text(2, "merge_bf16"), &[]).unwrap()).unwrap();
        let problems = build(&folder, &[("merge_bf16", Some(2)), ("merge_f16", None)], false);
        assert!(problems.len() == 1 && problems[0].contains("cannot be decompressed"), "{problems:?}");
        assert_eq!(build(&folder, &[("merge_bf16", None), ("merge_f16", Some(2))], false), [""; 0]);
        assert_eq!(image("merge_f16").read(folder.path()), Some(text(2, "merge_f16")));
    }
}
