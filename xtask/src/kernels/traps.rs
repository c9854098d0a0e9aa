//! Finds, in a kernel's PTX, its machine code and ptxas's log, the faults that compile without complaint.

use super::entry::Purpose;

/// Every trap that the kernel fell into. Those that only cost time do not apply to test kernels.
pub fn find(ptx: &str, log: &str, purpose: Purpose) -> Vec<String> {
    let mut traps = Vec::new();
    let code: Vec<&str> = ptx.lines().map(|line| line.split("//").next().unwrap_or_default().trim()).collect();
    let is_call = |word: &str| word == "call" || word.starts_with("call.");
    if code.iter().any(|line| line.split_whitespace().any(is_call)) {
        let functions = code.iter().filter(|line| line.contains(".func"));
        let names: Vec<&str> = functions.filter_map(|line| line.trim_end_matches('(').split(' ').next_back()).collect();
        traps.push(format!("a call was not inlined, or a panic path remains: {}", names.join(", ")));
    }
    let lines_with = |text: &'static str| log.lines().filter(move |line| line.contains(text)).map(str::to_owned);
    traps.extend(lines_with("ptxas warning"));
    traps.extend(lines_with("setmaxnreg").filter(|line| line.contains("ignored")));
    if purpose != Purpose::Test {
        if code.iter().any(|line| line.starts_with(".local")) {
            traps.push("uses local memory: an array is indexed at run time, or the argument's address is taken".into());
        }
        for cost in ["bytes stack frame", "bytes spill stores", "bytes spill loads"] {
            traps.extend(numbers_before(log, cost).find(|&bytes| bytes > 0).map(|bytes| format!("{bytes} {cost}")));
        }
        traps.extend(lines_with("Potential Performance Loss"));
    }
    traps.sort();
    traps.dedup();
    traps
}

/// The trap in a kernel's machine code, if it has one.
pub fn find_in_sass(sass: &str) -> Option<String> {
    let count = sass.matches("BRA.DIV").count();
    (count > 0).then(|| format!("{count} BRA.DIV: ptxas cannot prove a warp converged at a collective instruction"))
}

/// ptxas's remarks that are worth reading but are not faults.
pub fn notes(log: &str) -> Vec<String> {
    log.lines().filter(|line| line.contains("is injected")).map(str::to_owned).collect()
}

/// The bytes that a thread stores for lack of registers.
pub fn spilled_bytes(log: &str) -> u32 {
    numbers_before(log, "bytes spill stores").sum()
}

/// Registers per thread at launch.
pub fn registers(log: &str) -> Option<u32> {
    numbers_before(log, "registers").next()
}

fn numbers_before<'a>(log: &'a str, unit: &'a str) -> impl Iterator<Item = u32> + 'a {
    log.match_indices(unit).filter_map(|(at, _)| log[..at].split_whitespace().next_back()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &str = ".visible .entry recall(\n)\n{\n\t// call .local\n\tmov.u32 %r1, %tid.x;\n\tret;\n}\n";
    const LOG: &str = "ptxas info    : Function properties for recall\n    \
                       0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n\
                       ptxas info    : Used 168 registers, used 16 barriers\n";
    const SERIALISED: &str = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are \
                              serialized due to insufficient register resources in the function 'recall'";
    const IGNORED: &str = "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to \
                           determine register count at entry.";
    const CALL: &str = ".extern .func panic_bounds_check\n(\n);\n\t@%p1 call.uni panic_bounds_check, (param0);\n";

    #[test]
    fn a_clean_kernel_passes() {
        assert_eq!(find(PTX, LOG, Purpose::Product), [""; 0]);
        assert_eq!(registers(LOG), Some(168));
    }

    #[test]
    fn only_a_branch_on_divergence_is_a_trap() {
        assert_eq!(find_in_sass("/*0040*/ @P0 BRA `(.L_x_1) ;"), None);
        assert!(find_in_sass("/*0040*/ BRA.DIV UR4, `(.L_x_1) ;").is_some_and(|trap| trap.starts_with("1 BRA.DIV")));
    }

    #[test]
    fn each_trap_is_found() {
        let cases = [
            ("\t.local .align 4 .b8 __local_depot0[64];", LOG.to_owned(), "local memory", false),
            (PTX, LOG.replace("0 bytes stack", "64 bytes stack"), "64 bytes stack frame", false),
            (PTX, LOG.replace("0 bytes spill stores", "40 bytes spill stores"), "40 bytes spill stores", false),
            (PTX, LOG.replace("0 bytes spill loads", "8 bytes spill loads"), "8 bytes spill loads", false),
            (PTX, format!("{SERIALISED}\n{LOG}"), "serialized", false),
            (PTX, format!("{IGNORED}\n{LOG}"), "setmaxnreg", true),
            (PTX, format!("ptxas warning : Value of minnctapersm is out of range\n{LOG}"), "minnctapersm", true),
            (CALL, LOG.to_owned(), "panic_bounds_check", true),
        ];
        for (ptx, log, expected, applies_to_tests) in cases {
            let traps = find(ptx, &log, Purpose::Product);
            assert!(traps.len() == 1 && traps[0].contains(expected), "{expected}: {traps:?}");
            assert_eq!(find(ptx, &log, Purpose::Test).len(), usize::from(applies_to_tests), "{expected}");
        }
    }
}
