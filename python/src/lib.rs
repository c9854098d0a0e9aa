//! `ferroflash._native`: the raw interface, over Python's objects. It never links PyTorch.
//!
//! The module is private to the Python package, which vouches for every tensor and callback that it passes.

mod arguments;
mod error;
mod reader;
mod tensors;

use arguments::{Serving, Settings};
use error::{OverlapError, guarded};
use ferroflash::raw::{self, Prepared, Stream, Workspace};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use reader::Reader;

/// One GPU, or the emulator. Its methods check, plan and launch a call. A `TypeError` or a `ValueError` means that
/// nothing has run.
#[pyclass(frozen, module = "ferroflash._native")]
struct Engine {
    engine: raw::Engine,
    reader: Reader,
    /// Returns a tensor of so many bytes.
    allocate: Py<PyAny>,
    /// Returns the device's current stream.
    stream: Py<PyAny>,
}

type Named<'py> = Bound<'py, PyDict>;
/// Takes the names of a call's kernels, and says whether to read the call's lists back and check them.
type Report<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[pymethods]
impl Engine {
    #[new]
    fn new(
        ordinal: Option<u32>,
        device: Py<PyAny>,
        types: &Named,
        allocate: Py<PyAny>,
        stream: Py<PyAny>,
    ) -> PyResult<Self> {
        let engine = guarded(|| ordinal.map_or_else(|| Ok(raw::Engine::emulator()), raw::Engine::cuda))?;
        Ok(Self { engine, reader: Reader::new(device, types)?, allocate, stream })
    }

    fn forward(&self, tensors: &Named, report: Report, settings: Settings, heads_first: bool) -> PyResult<()> {
        let views = self.reader.read(tensors, heads_first)?;
        views.expect_output_apart()?;
        let call = views.forward(&settings)?;
        self.launch(tensors.py(), &guarded(|| self.engine.prepare(&call))?, report)
    }

    fn backward(
        &self,
        tensors: &Named,
        report: Report,
        settings: Settings,
        heads_first: bool,
        partial: bool,
        least_workspace: bool,
    ) -> PyResult<()> {
        let call = self.reader.read(tensors, heads_first)?.backward(&settings)?.partial(partial);
        let call = if least_workspace { call.with_least_workspace() } else { call };
        self.launch(tensors.py(), &guarded(|| self.engine.prepare_backward(&call))?, report)
    }

    fn cached(&self, tensors: &Named, report: Report, settings: Settings, serving: Serving) -> PyResult<()> {
        let views = self.reader.read(tensors, false)?;
        views.expect_output_apart()?;
        let call = views.cached(&settings, &serving)?;
        self.launch(tensors.py(), &guarded(|| self.engine.prepare(&call))?, report)
    }

    fn write_cache(&self, tensors: &Named) -> PyResult<()> {
        let (new, k_cache, v_cache) = self.reader.read(tensors, false)?.writing()?;
        let stream = self.stream(tensors.py())?;
        // SAFETY: the tensors are live and on the engine's device, whose current stream this is.
        tensors.py().detach(|| guarded(|| unsafe { self.engine.write_cache(&new, k_cache, v_cache, stream) }))
    }

    fn build_block_mask(&self, tensors: &Named) -> PyResult<()> {
        let ((mask, into), stream) = (self.reader.read(tensors, false)?.building()?, self.stream(tensors.py())?);
        // SAFETY: the tensors are live and on the engine's device, whose current stream this is. The lists are new.
        tensors.py().detach(|| guarded(|| unsafe { self.engine.build_block_mask(mask, &into, stream) }))
    }
}

impl Engine {
    fn stream(&self, py: Python<'_>) -> PyResult<Stream> {
        Ok(Stream::from_raw(self.stream.bind(py).call0()?.extract::<usize>()? as _))
    }

    /// Queues the call, or on the emulator runs it. Other Python threads go on meanwhile.
    fn launch(&self, py: Python<'_>, call: &Prepared, report: Report) -> PyResult<()> {
        let stream = self.stream(py)?;
        if let Some(report) = report
            && report.call1((guarded(|| call.kernels())?,))?.is_truthy()?
        {
            // SAFETY: the tensors are live and on the engine's device, whose current stream this is.
            py.detach(|| guarded(|| unsafe { call.check(stream) }))?;
        }
        let bytes = call.workspace_bytes();
        let memory = (bytes > 0).then(|| self.allocate.bind(py).call1((bytes,))).transpose()?;
        let address =
            memory.as_ref().map_or(Ok(0), |memory| memory.call_method0(intern!(py, "data_ptr"))?.extract())?;
        // SAFETY: the tensors are live and on the engine's device, whose current stream this is. The workspace and the
        // outputs are new, but for an `out` that was checked to lie apart. PyTorch hands their memory out again only
        // to later work on this stream.
        py.detach(|| guarded(|| unsafe { call.launch(Workspace::new(address, bytes), stream) }))
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Engine>()?;
    module.add("OverlapError", module.py().get_type::<OverlapError>())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
