//! Safetensors files.

mod cache;
mod extras;
mod floats;
mod input;
mod masks;
mod metadata;
mod names;
mod open;
mod output;
mod types;

pub use extras::integers;
pub use input::InputFile;
pub use metadata::Metadata;
pub use open::{deserialize, map, map_as};
pub use output::{require_writable, write};
pub use types::of as float_type;
