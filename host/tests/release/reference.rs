//! The reference.

use ferroflash::reference::{
    Array, Check, Comparison, Expected, ExpectedGradients, ExpectedRow, Gradient, GradientComparison, GradientRow,
    Reference, Row, Rule, Upstream,
};
use ferroflash::{Cache, DType, Element, Options, Plan, Result, Rotary, Softmax};
use std::fmt::{Debug, Display};

fn array<'a>() {
    implements!(Array: Copy + Debug + Send + Sync);
    fn new<'a, T: Element>(data: &'a [T], shape: &[usize]) -> Result<Array<'a>> {
        Array::new(data, &shape)
    }
    let _: fn(&'a [u8], DType, &[usize]) -> Result<Array<'a>> = Array::from_bytes;
    let _: fn(Array<'a>, usize, usize) -> Result<Array<'a>> = Array::swap_axes;
    let _: for<'s> fn(&'s Array<'a>) -> &'s [usize] = Array::shape;
    let _: fn(&Array<'a>) -> DType = Array::dtype;
}

fn row() {
    implements!(Row: Copy + Debug + Ord + Send + Sync);
    let _ = |this: Row| {
        let _: usize = this.batch;
        let _: usize = this.head;
        let _: usize = this.query;
    };
}

fn reference<'a>() {
    let _: fn(Array<'a>, Array<'a>, Array<'a>) -> Reference<'a> = Reference::new;
    let _: fn(Reference<'a>, Array<'a>, Array<'a>) -> Reference<'a> = Reference::packed;
    let _: fn(Reference<'a>, Cache<Array<'a>>) -> Reference<'a> = Reference::cache;
    let _: fn(Reference<'a>, Array<'a>, Array<'a>) -> Reference<'a> = Reference::append_to;
    fn rotary<'a>(this: Reference<'a>, rotary: impl Into<Option<Rotary<Array<'a>>>>) -> Reference<'a> {
        Reference::rotary(this, rotary)
    }
    fn alibi_slopes<'a>(this: Reference<'a>, slopes: impl Into<Option<Array<'a>>>) -> Reference<'a> {
        Reference::alibi_slopes(this, slopes)
    }
    fn sinks<'a>(this: Reference<'a>, sinks: impl Into<Option<Array<'a>>>) -> Reference<'a> {
        Reference::sinks(this, sinks)
    }
    fn q_descale<'a>(this: Reference<'a>, descale: impl Into<Option<Array<'a>>>) -> Reference<'a> {
        Reference::q_descale(this, descale)
    }
    fn k_descale<'a>(this: Reference<'a>, descale: impl Into<Option<Array<'a>>>) -> Reference<'a> {
        Reference::k_descale(this, descale)
    }
    fn v_descale<'a>(this: Reference<'a>, descale: impl Into<Option<Array<'a>>>) -> Reference<'a> {
        Reference::v_descale(this, descale)
    }
    let _: fn(Reference<'a>, f32, Array<'a>) -> Reference<'a> = Reference::dropout;
    let _: fn(Reference<'a>, Options) -> Reference<'a> = Reference::options;
    fn rows<'a>(this: Reference<'a>, rows: impl IntoIterator<Item = Row>) -> Reference<'a> {
        Reference::rows(this, rows)
    }
    let _: fn(Reference<'a>, usize, u64) -> Reference<'a> = Reference::sample;
    let _: fn(Reference<'a>, &'a (dyn Fn(u64, u64) + Sync)) -> Reference<'a> = Reference::progress;
    let _: fn(&Reference<'a>) -> Result<Expected> = Reference::compute;
    let _: fn(&Reference<'a>, Upstream) -> Result<ExpectedGradients> = Reference::backward;
}

fn expected() {
    implements!(Expected: Clone + Debug + Send + Sync);
    let _: fn(&Expected) -> &[ExpectedRow] = Expected::rows;
    fn subset(this: &Expected, keep: impl Fn(&ExpectedRow) -> bool) -> Expected {
        Expected::subset(this, keep)
    }
    fn compare(this: &Expected, out: Array, lse: Option<&[f32]>, rule: impl Into<Rule>) -> Result<Comparison> {
        Expected::compare(this, out, lse, rule)
    }
    fn compare_rows(
        this: &Expected,
        fetch: impl FnMut(Row, &mut [f32]) -> Result<Option<f32>>,
        rule: impl Into<Rule>,
    ) -> Result<Comparison> {
        Expected::compare_rows(this, fetch, rule)
    }
}

fn expected_row() {
    implements!(ExpectedRow: Clone + Debug + PartialEq + Send + Sync);
    let _ = |this: ExpectedRow| {
        let _: Row = this.row;
        let _: Vec<f64> = this.out;
        let _: Vec<f64> = this.plain;
        let _: f64 = this.lse;
        let _: usize = this.keys;
    };
}

fn rule() {
    implements!(Rule: Copy + Debug + Eq + Send + Sync);
}

fn check() {
    implements!(Check: Copy + Debug + PartialEq + Display + Send + Sync);
    let _ = |this: Check| {
        let _: f64 = this.error;
        let _: f64 = this.bound;
        let _: Option<Row> = this.worst;
        let _: f64 = this.rmse;
    };
    let _: fn(&Check) -> bool = Check::passed;
}

fn comparison() {
    implements!(Comparison: Copy + Debug + PartialEq + Display + Send + Sync);
    let _ = |this: Comparison| {
        let _: Check = this.out;
        let _: Option<Check> = this.lse;
        let _: f64 = this.largest_error;
        let _: f64 = this.plain_error;
        let _: f64 = this.plain_rmse;
        let _: usize = this.rows;
    };
    let _: fn(&Comparison) -> bool = Comparison::passed;
}

fn upstream<'a>() {
    implements!(Upstream: Copy + Debug + Send + Sync);
    let _: fn(Array<'a>) -> Upstream<'a> = Upstream::new;
    let _: fn(Upstream<'a>, &'a [f32]) -> Upstream<'a> = Upstream::dlse;
    let _: fn(Upstream<'a>, Array<'a>, &'a [f32]) -> Upstream<'a> = Upstream::trusting;
}

fn gradient() {
    implements!(Gradient: Copy + Debug + Eq + Send + Sync);
}

fn gradient_row() {
    implements!(GradientRow: Clone + Debug + PartialEq + Send + Sync);
    let _ = |this: GradientRow| {
        let _: Row = this.row;
        let _: Vec<f64> = this.exact;
        let _: Vec<f64> = this.plain;
    };
}

fn expected_gradients() {
    implements!(ExpectedGradients: Clone + Debug + Send + Sync);
    let _: fn(&ExpectedGradients, Gradient) -> &[GradientRow] = ExpectedGradients::rows;
    fn subset(this: &ExpectedGradients, keep: impl Fn(Gradient, &GradientRow) -> bool) -> ExpectedGradients {
        ExpectedGradients::subset(this, keep)
    }
    let _: fn(&ExpectedGradients, Array, Array, Array, Option<&[f32]>) -> Result<GradientComparison> =
        ExpectedGradients::compare;
    fn compare_rows(
        this: &ExpectedGradients,
        fetch: impl FnMut(Gradient, Row, &mut [f32]) -> Result<()>,
    ) -> Result<GradientComparison> {
        ExpectedGradients::compare_rows(this, fetch)
    }
}

fn gradient_comparison() {
    implements!(GradientComparison: Copy + Debug + PartialEq + Display + Send + Sync);
    let _ = |this: GradientComparison| {
        let _: Check = this.dq;
        let _: Check = this.dk;
        let _: Check = this.dv;
        let _: Option<Check> = this.dsinks;
    };
    let _: fn(&GradientComparison) -> bool = GradientComparison::passed;
}

fn conversions_and_literals(plan: &Plan) {
    let _: [Rule; 2] = [Softmax::Vector.into(), plan.into()];
    let _ = Row { batch: 0, head: 0, query: 0 };
    let _ = [Gradient::Dq, Gradient::Dk, Gradient::Dv, Gradient::Dsinks];
}
