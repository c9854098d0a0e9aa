//! The embedded kernels, and their decompression.

use ruzstd::decoding::{BlockDecodingStrategy, Dictionary, FrameDecoder};
use std::error::Error;

include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

/// One form of one kernel, compressed with zstd.
#[derive(Clone, Copy)]
pub struct Image {
    /// The kernel's name.
    pub kernel: &'static str,
    /// `ptx` or `cubin`.
    pub kind: &'static str,
    /// The kernel on whose image of the same kind this is a patch.
    pub base: Option<&'static str>,
    /// The zstd frame.
    pub frame: &'static [u8],
}

pub(super) fn find<'a>(images: &'a [Image], kernel: &str, kind: &str) -> Option<&'a Image> {
    images.iter().find(|image| image.kernel == kernel && image.kind == kind)
}

impl Image {
    /// The PTX or cubin. Its base must be among `images`.
    pub(super) fn decompress(&self, images: &[Self]) -> Result<Vec<u8>, Box<dyn Error>> {
        let contents = self.contents(images)?;
        Ok(if self.kind == "ptx" { super::ptx_delta::decode(&contents) } else { contents })
    }

    fn contents(&self, images: &[Self]) -> Result<Vec<u8>, Box<dyn Error>> {
        let (mut decoder, mut frame) = (FrameDecoder::new(), self.frame);
        decoder.init(&mut frame)?;
        if let Some(base) = self.base {
            let base = find(images, base, self.kind).ok_or_else(|| format!("its base {base} is not embedded"))?;
            // A raw dictionary has only content: no id, no tables, and the repeat offsets that any frame starts with.
            decoder.add_dict(Dictionary {
                id: 0,
                fse: Default::default(),
                huf: Default::default(),
                dict_content: base.contents(images)?,
                offset_hist: [1, 4, 8],
            })?;
            decoder.force_dict(0)?;
        }
        decoder.decode_blocks(&mut frame, BlockDecodingStrategy::All)?;
        let contents = decoder.collect().unwrap_or_default();
        if decoder.get_checksum_from_data().is_some_and(|sum| Some(sum) != decoder.get_calculated_checksum()) {
            return Err("its checksum is wrong; run `cargo xtask build-ptx`".into());
        }
        Ok(contents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferroflash_kernels::variants::{self, Purpose};

    #[test]
    fn every_shipped_kernel_is_embedded_and_decompresses() {
        for kernel in variants::all().filter(|kernel| kernel.purpose != Purpose::Experiment) {
            let name = kernel.name;
            let read = |kind| find(IMAGES, name, kind).map(|image| image.decompress(IMAGES).unwrap());
            let ptx = String::from_utf8(read("ptx").expect(name)).unwrap();
            assert!(ptx.contains(&format!(".entry {name}")), "{name}");
            assert!(read("cubin").is_none_or(|cubin| cubin.starts_with(b"\x7fELF")), "{name}");
        }
    }

    #[test]
    fn a_patch_on_a_wrong_or_missing_base_is_an_error() {
        let patches = IMAGES.iter().filter(|image| image.base.is_some());
        let patch = patches.min_by_key(|image| image.frame.len()).unwrap();
        let others = IMAGES.iter().filter(|image| image.base.is_none() && Some(image.kernel) != patch.base);
        let largest = others.max_by_key(|image| image.frame.len()).unwrap();
        let wrong = Image { kernel: patch.base.unwrap(), kind: patch.kind, ..*largest };
        assert!(patch.decompress(&[wrong]).unwrap_err().to_string().contains("checksum"));
        assert!(patch.decompress(&[]).is_err());
    }
}
