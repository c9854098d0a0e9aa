//! What the kernels crate says about each entry point, and the header that follows from it.

use anyhow::{Context, Result, bail, ensure};
use std::path::PathBuf;

/// How one generation of GPUs is compiled for.
#[derive(Debug, PartialEq)]
pub struct Family {
    pub cpu: &'static str,
    /// The lowest PTX version that has the family's instructions: a higher one needs a newer driver.
    pub ptx: &'static str,
    /// Whether the cubin is embedded too. A family that serves several generations is left to the driver's compiler.
    pub embeds_cubin: bool,
    /// Other GPUs for which the driver compiles its PTX.
    pub later_cpus: &'static [&'static str],
}

pub const SM80: Family =
    Family { cpu: "sm_80", ptx: "ptx78", embeds_cubin: false, later_cpus: &["sm_86", "sm_89", "sm_100", "sm_120"] };
pub const SM90: Family = Family { cpu: "sm_90a", ptx: "ptx80", embeds_cubin: true, later_cpus: &[] };

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Product,
    Experiment,
    Test,
}

#[derive(Debug, PartialEq)]
pub struct Kernel {
    pub name: String,
    pub family: &'static Family,
    pub threads: u32,
    pub min_blocks: u32,
    pub shared_bytes: u32,
    pub purpose: Purpose,
}

/// Reads the `// kernel NAME sm=90 ...` lines that the crate emits.
pub fn parse_list(ptx: &str) -> Result<Vec<Kernel>> {
    let lines = ptx.lines().filter_map(|line| line.trim().strip_prefix("// kernel "));
    let kernels = lines.map(|line| Kernel::parse(line).with_context(|| format!("cannot read `// kernel {line}`")));
    let mut kernels = kernels.collect::<Result<Vec<_>>>()?;
    kernels.sort_by(|a, b| a.name.cmp(&b.name));
    if let Some(pair) = kernels.windows(2).find(|pair| pair[0].name == pair[1].name) {
        bail!("two kernels are named {}", pair[0].name);
    }
    Ok(kernels)
}

impl Kernel {
    fn parse(line: &str) -> Result<Self> {
        let field = |key: &str| -> Result<u32> {
            let value = line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
            Ok(value.with_context(|| format!("`{key}` is missing"))?.parse()?)
        };
        Ok(Self {
            name: line.split_whitespace().next().context("the name is missing")?.to_owned(),
            family: match field("sm")? {
                80 => &SM80,
                90 => &SM90,
                other => bail!("sm is {other}, not 80 or 90"),
            },
            threads: field("threads")?,
            min_blocks: field("min_blocks")?,
            shared_bytes: field("shared")?,
            purpose: match field("purpose")? {
                0 => Purpose::Product,
                1 => Purpose::Experiment,
                2 => Purpose::Test,
                other => bail!("purpose is {other}, not 0, 1 or 2"),
            },
        })
    }

    pub fn work_file(&self, extension: &str) -> PathBuf {
        super::work_folder().join(format!("{}.{extension}", self.name))
    }

    /// Adds what rustc has no syntax for: launch bounds, and the 64-byte alignment that a tensor map in the argument
    /// needs. The body is left alone.
    pub fn patch_header(&self, ptx: &str) -> Result<String> {
        let Self { name, threads, min_blocks, .. } = self;
        let entries = ptx.matches(".entry ").count();
        ensure!(entries == 1, "the module has {entries} entries, not 1");
        let opening = format!(".entry {name}(");
        let (before, rest) = ptx.split_once(&opening).with_context(|| format!("the entry is not named {name}"))?;
        let (parameters, body) = rest.split_once(')').context("the parameter list does not end")?;
        let [".param", ".align", _, ".b8", parameter] = parameters.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("a kernel takes one struct by value, not `{}`", parameters.trim());
        };
        let bounds = format!(".maxntid {threads}, 1, 1\n.minnctapersm {min_blocks}");
        Ok(format!("{before}{opening}\n\t.param .align 64 .b8 {parameter}\n)\n{bounds}{body}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str = "\t// kernel forward sm=90 threads=384 min_blocks=1 shared=1234 purpose=2\n";

    fn forward() -> Kernel {
        let name = "forward".to_owned();
        Kernel { name, family: &SM90, threads: 384, min_blocks: 1, shared_bytes: 1234, purpose: Purpose::Test }
    }

    #[test]
    fn reads_the_list() {
        assert_eq!(parse_list(&format!(".version 8.0\n{LINE}// other\n")).unwrap(), [forward()]);
    }

    #[test]
    fn refuses_a_bad_list() {
        for list in [LINE.repeat(2), LINE.replace("sm=90", "sm=75"), LINE.replace("threads=384", "")] {
            assert!(parse_list(&list).is_err(), "{list}");
        }
    }

    #[test]
    fn patches_only_the_header() {
        let ptx = ".visible .entry forward(\n\t.param .align 8 .b8 forward_param_0[576]\n)\n{\n\t// (.align 8)\n}\n";
        let patched = ".visible .entry forward(\n\t.param .align 64 .b8 forward_param_0[576]\n)\n\
                       .maxntid 384, 1, 1\n.minnctapersm 1\n{\n\t// (.align 8)\n}\n";
        assert_eq!(forward().patch_header(ptx).unwrap(), patched);
    }

    #[test]
    fn refuses_other_signatures() {
        for ptx in [".entry forward(.param .u64 p)", ".entry other(.param .align 8 .b8 p[8])", ""] {
            assert!(forward().patch_header(ptx).is_err(), "{ptx}");
        }
    }
}
