//! The flags and the JSON members of the first release. A script that was written against it must keep working, so a
//! failure here calls for a change to the command, and not to these lists.

use crate::{ferroflash, ferroflash_in};
use serde_json::Value;
use std::mem::discriminant;

const RUN_AND_BENCH: &str = "\
    --device auto --device cuda --device cuda:1 --device emulator --json --arch auto --arch sm80 --arch sm90 \
    --softmax auto --softmax vector --softmax tensor --softmax tensor-full --causal --seqlen 1,2 --seqlen-k 1 \
    --batch 1 --heads 1 --kv-heads 1 --head-dim 8 --value-dim 8 --seed 1 --dtype f16 --dtype bf16 --dtype e4m3 \
    --kv-dtype e4m3 --window -1,0 --softcap 1.5 --packed 1,2 --packed-k 1,2 --alibi --alibi-slopes \
    --alibi-slopes 0.5,1 --sinks --sinks 0.5,1 --dropout-p 0.1 --cache-seqlens 1,2 --page-size 16 --cache-leftpad \
    --cache-leftpad 1,2 --cache-batch-idx --cache-batch-idx 1,0 --splits 2 --batch-invariant --max-seqlen-q 1 \
    --backward --deterministic --input file";
const RUN: &str = "\
    --scale -0.5 --output file --layout bshd --layout bhsd --no-check --check-rows 1 --out-dtype f16 --append \
    --rotary-dim 16 --rotary-interleaved";
const BENCH: &str = "\
    --arch sm80,sm90 --softmax vector,tensor --config sm80:vector,sm90:auto --mask none,causal --runs 1 --rest 0.5 \
    --head-dim 64,128 --dtype f16,bf16 --kv-dtype bf16,e4m3 --grid=--causal --ablation --tune --errors --decode \
    --input one two --kernel a,b --deal fixed,counter --tail 1,2";

#[test]
fn every_flag_takes_its_values() {
    let commands = [
        ("run", RUN_AND_BENCH),
        ("run", RUN),
        ("bench", RUN_AND_BENCH),
        ("bench", BENCH),
        ("merge one two", "--output file --layout bhsd --device emulator --json"),
        ("info", "--device emulator --json"),
    ];
    // The parser judges each flag and value that comes before `--help`, and then runs nothing.
    ferroflash("run --arch sm70 --help").expect(2, &["sm70"]);
    ferroflash("run --unknown --help").expect(2, &["--unknown"]);
    for (command, flags) in commands {
        for flag in flags[2..].split(" --") {
            ferroflash(&format!("{command} --{flag} --help")).expect(0, &[]);
        }
    }
    ferroflash("--version").expect(0, &[]);
}

/// `released` has a blank of the right type for each member, or null for one that the command leaves null. An array
/// there describes the first element.
fn assert_has_members(actual: &Value, released: &Value, path: &str) {
    assert!(released.is_null() || discriminant(actual) == discriminant(released), "{path} is {actual}");
    match released {
        Value::Array(elements) => assert_has_members(&actual[0], &elements[0], &format!("{path}[0]")),
        Value::Object(members) => {
            for (name, member) in members {
                let path = format!("{path}.{name}");
                assert_has_members(actual.get(name).unwrap_or_else(|| panic!("{path} is missing")), member, &path);
            }
        }
        _ => {}
    }
}

#[test]
fn every_json_member_keeps_its_place_and_type() {
    let folder = tempfile::tempdir().unwrap();
    for case in serde_json::from_str::<Vec<Value>>(include_str!("release.json")).unwrap() {
        let (arguments, status) = (case["arguments"].as_str().unwrap(), case["status"].as_i64().unwrap());
        let report = ferroflash_in(folder.path(), &format!("{arguments} --json")).expect(status as i32, &[]).json();
        assert_has_members(&report, &case["prints"], &format!("`{arguments}`: "));
    }
}
