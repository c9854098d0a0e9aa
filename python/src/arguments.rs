//! The scalar arguments, which arrive as the named tuples of `_arguments.py`.

use crate::error::invalid;
use ferroflash::{Arch, Options, Softmax};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyString;
use std::fmt::Display;

pub struct Settings {
    pub dropout_p: f32,
    pub options: Options,
}

/// What only a call over a cache has.
pub struct Serving {
    pub is_interleaved: bool,
    pub splits: Option<usize>,
    pub batch_invariant: bool,
    pub max_seqlen_q: Option<usize>,
}

impl<'py> FromPyObject<'_, 'py> for Settings {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (fields, py) = (Fields(&object), object.py());
        let bound = |field| {
            let bound: i64 = fields.named(field, "a bound of window_size", "a 64-bit integer, or -1 for none")?;
            PyResult::Ok(usize::try_from(bound).ok())
        };
        let dropout_p = fields.get(intern!(py, "dropout_p"), "a number")?;
        if !(0.0..1.0).contains(&dropout_p) {
            return Err(invalid("dropout_p", dropout_p, "a probability from 0 to under 1"));
        }
        let modes = [
            ("auto", Softmax::Auto),
            ("vector", Softmax::Vector),
            ("tensor", Softmax::Tensor),
            ("tensor-full", Softmax::TensorFull),
        ];
        let options = Options::new()
            .scale(fields.get::<Option<f32>>(intern!(py, "softmax_scale"), "a number or None")?)
            .causal(fields.get(intern!(py, "causal"), "a bool")?)
            .window(bound(intern!(py, "window_left"))?, bound(intern!(py, "window_right"))?)
            .softcap(fields.get::<f32>(intern!(py, "softcap"), "a number, or 0 for none")?)
            .sm_margin(fields.get(intern!(py, "sm_margin"), "an integer from 0 up")?)
            .softmax(fields.choice(intern!(py, "softmax"), &modes)?)
            .arch(
                fields
                    .choice(intern!(py, "arch"), &[("auto", Arch::Auto), ("sm80", Arch::Sm80), ("sm90", Arch::Sm90)])?,
            );
        Ok(Self { dropout_p, options })
    }
}

impl<'py> FromPyObject<'_, 'py> for Serving {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (fields, py) = (Fields(&object), object.py());
        let splits = match fields.get::<i64>(intern!(py, "num_splits"), "an integer")? {
            0 => None,
            splits @ 1..=128 => Some(splits as usize),
            splits => return Err(invalid("num_splits", splits, "1 to 128, or 0 to choose")),
        };
        Ok(Self {
            is_interleaved: fields.get(intern!(py, "rotary_interleaved"), "a bool")?,
            splits,
            batch_invariant: fields.get(intern!(py, "batch_invariant"), "a bool")?,
            max_seqlen_q: fields.get(intern!(py, "max_seqlen_q"), "an integer from 0 up, or None")?,
        })
    }
}

struct Fields<'a, 'py>(&'a Bound<'py, PyAny>);

impl<'py> Fields<'_, 'py> {
    fn get<T: FromPyObjectOwned<'py>>(&self, field: &Bound<'py, PyString>, accepted: &str) -> PyResult<T> {
        self.named(field, field, accepted)
    }

    /// For a field that the user knows by another name.
    fn named<T>(&self, field: &Bound<'py, PyString>, name: impl Display, accepted: &str) -> PyResult<T>
    where
        T: FromPyObjectOwned<'py>,
    {
        let item = self.0.getattr(field)?;
        item.extract().map_err(|_| PyTypeError::new_err(format!("{name} is {item:?}; expected {accepted}")))
    }

    fn choice<T: Copy>(&self, field: &Bound<'py, PyString>, choices: &[(&str, T)]) -> PyResult<T> {
        let given: PyBackedStr = self.get(field, "a string")?;
        choices.iter().find(|(text, _)| **text == *given).map(|&(_, choice)| choice).ok_or_else(|| {
            invalid(field, &*given, &choices.iter().map(|&(text, _)| text).collect::<Vec<_>>().join(", "))
        })
    }
}
