//! The documented interface of the first release. A program that was written against it must keep compiling, so a
//! failure here calls for a change to the library, and not to these files.
//!
//! A function with a plain signature must coerce to that function pointer. A generic one is called from a function with
//! its signature, which passes each reference by another, as a caller does who relies on deref coercion.

#![allow(dead_code, reason = "most of it has only to compile")]
#![allow(clippy::needless_borrow, clippy::type_complexity, reason = "the coercions and the types are what is tested")]
#![allow(clippy::extra_unused_lifetimes, reason = "the types in the bodies use them")]

use ferroflash_cust_shim as _;

/// Fails to compile unless the type has the traits.
macro_rules! implements {
    ($type:ty: $($traits:tt)+) => {{
        fn check<T: $($traits)+>() {}
        check::<$type>();
    }};
}

mod raw;
mod reference;
mod safe;
mod shared;
