//! What a captured layer says of its own mask and scale.

use safetensors::SafeTensors;

/// Other programs write metadata too, so whatever does not parse counts as absent.
#[derive(Clone, Copy)]
pub struct Metadata {
    pub causal: Option<bool>,
    pub scale: Option<f32>,
}

impl Metadata {
    pub fn read(bytes: &[u8]) -> Self {
        let header = SafeTensors::read_metadata(bytes).ok();
        let text = |key| header.as_ref()?.1.metadata().as_ref()?.get(key);
        Self {
            causal: text("causal").and_then(|text| text.to_lowercase().parse().ok()),
            scale: text("scale").and_then(|text| text.parse().ok()).filter(|scale: &f32| scale.is_finite()),
        }
    }
}
