//! `ferroflash._native`: the raw interface, over Python's objects. It never links PyTorch.
//!
//! The module is private to the Python package, which vouches for every address and stream that it passes.

mod arguments;
mod error;
mod reader;
mod tensors;

use arguments::{Serving, Settings};
use error::{OverlapError, guarded};
use ferroflash::raw::{self, Backward, Forward, Stream, Workspace};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use reader::Reader;

/// One GPU, or the emulator. Its methods check and plan a call, and touch no memory.
#[pyclass(frozen, module = "ferroflash._native")]
struct Engine {
    engine: raw::Engine,
    reader: Reader,
}

type Named<'py> = Bound<'py, PyDict>;

#[pymethods]
impl Engine {
    #[new]
    fn new(ordinal: Option<u32>, device: Py<PyAny>, types: &Named) -> PyResult<Self> {
        let engine = guarded(|| ordinal.map_or_else(|| Ok(raw::Engine::emulator()), raw::Engine::cuda))?;
        Ok(Self { engine, reader: Reader::new(device, types)? })
    }

    fn forward(&self, tensors: &Named, settings: Settings, heads_first: bool) -> PyResult<Call> {
        let tensors = self.reader.read(tensors, heads_first)?;
        tensors.expect_output_apart()?;
        self.plan(Pass::Forward(tensors.forward(&settings)?))
    }

    fn backward(&self, tensors: &Named, settings: Settings, heads_first: bool, partial: bool) -> PyResult<Call> {
        self.plan(Pass::Backward(self.reader.read(tensors, heads_first)?.backward(&settings)?.partial(partial)))
    }

    fn cached(&self, tensors: &Named, settings: Settings, serving: Serving) -> PyResult<Call> {
        let tensors = self.reader.read(tensors, false)?;
        tensors.expect_output_apart()?;
        self.plan(Pass::Forward(tensors.cached(&settings, &serving)?))
    }
}

impl Engine {
    fn plan(&self, pass: Pass) -> PyResult<Call> {
        let workspace_bytes = guarded(|| match &pass {
            Pass::Forward(call) => self.engine.workspace_bytes(call),
            Pass::Backward(call) => Ok(self.engine.plan_backward(call)?.workspace_bytes()),
        })?;
        Ok(Call { engine: self.engine.clone(), pass, workspace_bytes })
    }
}

#[expect(clippy::large_enum_variant, reason = "one lives for the length of a call")]
enum Pass {
    Forward(Forward),
    Backward(Backward),
}

/// A call whose arguments are in order.
#[pyclass(frozen, module = "ferroflash._native")]
struct Call {
    engine: raw::Engine,
    pass: Pass,
    #[pyo3(get)]
    workspace_bytes: usize,
}

#[pymethods]
impl Call {
    /// The names of the main kernels.
    fn kernels(&self) -> PyResult<Vec<&'static str>> {
        guarded(|| match &self.pass {
            Pass::Forward(call) => Ok(vec![self.engine.plan(call)?.kernel()]),
            Pass::Backward(call) => Ok(self.engine.plan_backward(call)?.kernels().collect()),
        })
    }

    /// Queues the call, or on the emulator runs it. Other Python threads go on meanwhile.
    fn launch(&self, py: Python<'_>, workspace: u64, stream: usize) -> PyResult<()> {
        let (workspace, stream) = (Workspace::new(workspace, self.workspace_bytes), Stream::from_raw(stream as _));
        // SAFETY: the package describes live tensors of the engine's device, and passes that device's current stream.
        // It has just allocated the workspace and the outputs, but for an `out` that was checked to lie apart, and
        // PyTorch reuses memory in the order of the stream.
        let launch = || unsafe {
            match &self.pass {
                Pass::Forward(call) => self.engine.forward(call, workspace, stream),
                Pass::Backward(call) => self.engine.backward(call, workspace, stream),
            }
        };
        py.detach(|| guarded(launch))
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Engine>()?;
    module.add_class::<Call>()?;
    module.add("OverlapError", module.py().get_type::<OverlapError>())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
