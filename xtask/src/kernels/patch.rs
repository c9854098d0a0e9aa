//! zstd frames that may refer to a base, as those of `zstd --patch-from` do. An empty base makes an ordinary frame.

use std::io::{Read, Result, Write};

const LEVEL: i32 = 19;

/// The frame has a checksum, so that the wrong base is an error and not a wrong kernel.
pub fn compress(contents: &[u8], base: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = zstd::Encoder::with_ref_prefix(Vec::new(), LEVEL, base)?;
    encoder.include_checksum(true)?;
    encoder.set_pledged_src_size(Some(contents.len() as u64))?;
    encoder.write_all(contents)?;
    encoder.finish()
}

pub fn decompress(frame: &[u8], base: &[u8]) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    zstd::Decoder::with_ref_prefix(frame, base)?.read_to_end(&mut contents)?;
    Ok(contents)
}
