//! The library's failures, as Python's exceptions.

use ferroflash::Error;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use std::fmt::{Debug, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};

pyo3::create_exception!(ferroflash._native, OverlapError, PyValueError, "The output may share memory with an input.");

/// Runs library code. A panic becomes a `RuntimeError`, which unlike PyO3's own exception is an `Exception`.
pub fn guarded<T>(work: impl FnOnce() -> ferroflash::Result<T>) -> PyResult<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(exception),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(PyRuntimeError::new_err(format!("a bug in Ferroflash: {}", text.unwrap_or("it panicked"))))
        }
    }
}

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid { ref argument, .. } if argument.starts_with("the type of") => PyTypeError::new_err(message),
        _ if error.is_bad_input() => PyValueError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

pub fn invalid(argument: impl Display, value: impl Debug, accepted: &str) -> PyErr {
    PyValueError::new_err(format!("{argument} is {value:?}; expected {accepted}"))
}
