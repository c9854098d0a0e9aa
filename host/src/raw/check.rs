//! Copies a call's lists to the host, for the opt-in check.

use super::{Backend, Stream, View};
use crate::Result;
use crate::error::zeroed_vec;

/// Waits for `stream`, and returns an i32 view's numbers in row-major order.
///
/// # Safety
/// The stream is live, and the backend can read the view's span.
pub(super) unsafe fn read_list(backend: &Backend, list: View, stream: Stream) -> Result<Vec<i32>> {
    if list.is_empty() {
        return Ok(Vec::new());
    }
    let mut span = zeroed_vec::<i32>(list.span_bytes() as usize / size_of::<i32>())?;
    match backend {
        // SAFETY: the caller vouches for the stream and the span.
        Backend::Cuda(gpu) => unsafe { gpu.enter()?.read(list.address(), &mut span, stream) }?,
        // SAFETY: likewise; and validation has found the address aligned.
        Backend::Emulator(_) => unsafe { (list.address() as *const i32).copy_to(span.as_mut_ptr(), span.len()) },
    }
    Ok(list.offsets().map(|offset| span[offset]).collect())
}
