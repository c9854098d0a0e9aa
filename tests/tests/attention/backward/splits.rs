//! Tiles that are split along their heads and their length.

use super::call::{Training, add_tables, check};
use super::edge_cases::extreme_logits;
use crate::case::{Case, Layout};
use crate::check::{Launch, each};
use crate::long_sums::long;
use anyhow::{Result, ensure};
use ferroflash::{DType, Device, DqMethod, Overrides, half::bf16};
use ferroflash_tests::{Config, Suite};

/// With a pass over queries, the only method that splits lengths too.
pub fn split(case: Case, parts: [u32; 2]) -> Case {
    Case { overrides: Overrides { parts: Some(parts), dq: Some(DqMethod::OwnPass), ..case.overrides }, ..case }
}

pub fn add(suite: &mut Suite, config: Config) {
    let grouped = Case { heads: 6, kv_heads: 1, head_dim: 40, value_dim: Some(24), ..Case::new(40, 150) };
    let square = Case { heads: 2, kv_heads: 2, head_dim: 16, ..Case::new(300, 300) };
    let options = Case { heads: 4, kv_heads: 2, batch: 2, head_dim: 16, dlse: true, ..Case::new(140, 270) };
    let packed = Case { heads: 2, head_dim: 16, ..Case::packed(&[(30, 270), (0, 9), (140, 0), (150, 5)], [3, 2]) };
    let narrow = |queries, keys| Case { head_dim: 8, ..long(DType::Bf16, queries, keys) };
    let tables = [
        ("splits::heads", [[2, 1], [3, 1], [6, 2]].map(|parts| split(grouped, parts)).to_vec()),
        (
            "splits::tiles_with_fewer_blocks_than_parts",
            vec![
                split(Case { causal: true, ..square }, [1, 3]),
                split(Case { window: (Some(9), Some(0)), seqlen_k: 140, ..square }, [1, 32]),
                split(Case { seqlen_q: 0, ..square }, [1, 2]),
                split(Case { seqlen_k: 0, ..square }, [1, 2]),
            ],
        ),
        (
            "splits::options",
            vec![
                split(options.with_every_option(), [2, 2]),
                split(Case { dropout: Some(0.3), gradient_layouts: [Layout::Padded; 4], ..options }, [2, 2]),
                split(Case { heads: 1, kv_heads: 1, batch: 1, seqlen_q: 3, ..options }, [1, 3]),
                split(packed.with_every_option(), [2, 2]),
            ],
        ),
        ("splits::extreme_logits", extreme_logits().into_iter().map(|case| split(case, [2, 2])).collect()),
        ("splits::flushes", vec![split(narrow(3, 67_000), [1, 2]), split(narrow(67_000, 3), [1, 2])]),
    ];
    add_tables(suite, config, tables);
    suite.add("backward::splits::repeat_bit_for_bit", move |device| {
        each(&[split(grouped, [6, 2])], |case| {
            ensure!(check(device, config, case)? == check(device, config, case)?, "the gradients differ");
            Ok(())
        })
    });
    suite.add("backward::splits::the_first_releases_workspace_serves", move |device| small_workspace(device, config));
}

/// With 16 bytes for each query of each head, and 16 more, the tiles stay whole.
fn small_workspace(device: &Device, config: Config) -> Result<()> {
    let case = Case { heads: 8, kv_heads: 1, head_dim: 16, ..Case::new(300, 20) };
    let (mut training, least) = (Training::<bf16>::new(device, config, &case)?, 16 + 16 * 8 * 300);
    ensure!(training.workspace_bytes() > least, "the planner does not split this case");
    training.limit_workspace(least)?;
    ensure!(training.run()? == check(device, config, &split(case, [1, 1]))?, "the tiles were not whole");
    Ok(())
}
