//! Reads PyTorch's tensors through their Python attributes, so that nothing is bound to one build of it.

use crate::error::{exception, invalid};
use crate::tensors::Tensors;
use ferroflash::DType;
use ferroflash::raw::View;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyTuple};

const TYPES: [DType; 7] = [DType::Bf16, DType::F16, DType::E4m3, DType::F32, DType::I32, DType::I64, DType::Bool];
/// The tensors that have tokens and heads. A mask or a bias has its heads first in any case.
const WITH_HEADS: [&str; 8] = ["q", "k", "v", "out", "dout", "dq", "dk", "dv"];

/// Reads the tensors of one device.
pub struct Reader {
    device: Py<PyAny>,
    /// PyTorch has one object for each type.
    types: Vec<(Py<PyAny>, DType)>,
}

impl Reader {
    /// `names` has our name for each of PyTorch's types.
    pub fn new(device: Py<PyAny>, names: &Bound<'_, PyDict>) -> PyResult<Self> {
        let pair = |(object, name): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
            let name: String = name.extract()?;
            let dtype = TYPES.into_iter().find(|dtype| dtype.to_string() == name);
            Ok((object.unbind(), dtype.ok_or_else(|| invalid("a type", name, "one of the library's"))?))
        };
        Ok(Self { device, types: names.iter().map(pair).collect::<PyResult<_>>()? })
    }

    /// With `heads_first`, Q, K, V and their like are (batch, heads, length, dim).
    pub fn read(&self, tensors: &Bound<'_, PyDict>, heads_first: bool) -> PyResult<Tensors> {
        let mut views = Vec::with_capacity(tensors.len());
        for (name, tensor) in tensors {
            let name: PyBackedStr = name.extract()?;
            let view = self.view(&name, &tensor)?;
            let is_swapped = heads_first && view.shape().len() == 4 && WITH_HEADS.contains(&&*name);
            views.push((name, if is_swapped { view.swap_axes(1, 2).map_err(exception)? } else { view }));
        }
        Ok(Tensors(views))
    }

    fn view(&self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<View> {
        let py = tensor.py();
        let (device, dtype) = (tensor.getattr(intern!(py, "device"))?, tensor.getattr(intern!(py, "dtype"))?);
        if !device.eq(&self.device)? {
            let message = format!("the device of {name} is {device}; expected that of q, {}", self.device.bind(py));
            return Err(PyValueError::new_err(message));
        }
        let Some(&(_, dtype)) = self.types.iter().find(|(object, _)| object.is(&dtype)) else {
            return Err(PyTypeError::new_err(format!("the type of {name} is {dtype}; expected f16, bf16 or e4m3")));
        };
        let extents = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
        let steps = tensor.call_method0(intern!(py, "stride"))?.cast_into::<PyTuple>()?;
        let (rank, mut shape, mut strides) = (extents.len(), [0; 4], [0; 4]);
        if rank > shape.len() {
            return Err(invalid(format_args!("the shape of {name}"), extents.to_list(), "at most four axes"));
        }
        for axis in 0..rank {
            shape[axis] = extents.get_borrowed_item(axis)?.extract()?;
            strides[axis] = steps.get_borrowed_item(axis)?.extract()?;
        }
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        View::new(address, dtype, &shape[..rank], &strides[..rank]).map_err(exception)
    }
}
