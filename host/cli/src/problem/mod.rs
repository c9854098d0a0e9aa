//! A problem before any large tensor exists: its types, extents and small tensors.

mod cache;
mod describe;
mod extents;
mod extras;
mod layout;
mod masks;
mod operands;
mod outline;
mod shape;
mod table;
mod types;
mod work;

pub use cache::{KvCache, RotaryTables, shuffled};
pub use describe::describe_options;
pub use extents::Extents;
pub use extras::{Dropout, Extras};
pub use layout::Layout;
pub use masks::{Bytes, Masks};
pub use operands::{Operand, Operands};
pub use outline::forward_options;
pub use shape::{Mla, Shape};
pub use table::Table;
pub use types::Types;
