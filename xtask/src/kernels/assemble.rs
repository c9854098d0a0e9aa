//! Runs ptxas and nvdisasm.

use super::entry::Kernel;
use crate::{
    cache,
    process::{Run, command},
    tools,
};
use anyhow::{Context, Result};
use std::{fs, path::Path};

pub struct Assembly {
    pub ptx: String,
    pub cubin: Vec<u8>,
    /// What ptxas printed.
    pub log: String,
}

/// Assembles `ptx`, unless the same text was assembled last time.
pub fn assemble(ptxas: &Path, kernel: &Kernel, ptx: String) -> Result<Assembly> {
    let [source, cubin, log] = ["ptx", "cubin", "log"].map(|extension| kernel.work_file(extension));
    fs::write(&source, &ptx)?;
    let mut ptxas = command(ptxas);
    // Relative names keep the checkout's place out of the cubin.
    ptxas.current_dir(super::work_folder()).args(["--verbose", "--gpu-name", kernel.family.cpu]);
    ptxas.arg(format!("{}.ptx", kernel.name)).arg("--output-file").arg(format!("{}.cubin", kernel.name));
    cache::ensure(&cubin, (&ptx, tools::PTXAS, format!("{ptxas:?}")), || {
        // A panic path leaves a call to an undefined function, which the traps explain better than ptxas does.
        let output = ptxas.diagnostics().with_context(|| match super::traps::find(&ptx, "", kernel.purpose) {
            traps if traps.is_empty() => "the PTX does not assemble".to_owned(),
            traps => traps.join("; "),
        })?;
        Ok(fs::write(&log, output)?)
    })?;
    Ok(Assembly { ptx, cubin: fs::read(cubin)?, log: fs::read_to_string(log)? })
}

/// Assembles the PTX of the kernel's last assembly for each later GPU, as that GPU's driver will. Returns the logs.
pub fn assemble_for_later_gpus(
    ptxas: &Path,
    kernel: &Kernel,
    assembly: &Assembly,
) -> Result<Vec<(&'static str, String)>> {
    let assemble = |&cpu: &&'static str| {
        let log = kernel.work_file(&format!("{cpu}.log"));
        let mut ptxas = command(ptxas);
        ptxas.args(["--verbose", "--gpu-name", cpu, "--output-file", "/dev/null"]).arg(kernel.work_file("ptx"));
        cache::ensure(&log, (&assembly.ptx, tools::PTXAS), || {
            Ok(fs::write(&log, ptxas.diagnostics().with_context(|| format!("the PTX does not assemble for {cpu}"))?)?)
        })?;
        Ok((cpu, fs::read_to_string(log)?))
    };
    kernel.family.later_cpus.iter().map(assemble).collect()
}

/// The machine code of the kernel's last assembly, as text.
pub fn disassemble(nvdisasm: &Path, kernel: &Kernel, assembly: &Assembly) -> Result<String> {
    let sass = kernel.work_file("sass");
    cache::ensure(&sass, (&assembly.cubin, tools::NVDISASM), || {
        Ok(fs::write(&sass, command(nvdisasm).arg("--print-code").arg(kernel.work_file("cubin")).read()?)?)
    })?;
    Ok(fs::read_to_string(sass)?)
}
