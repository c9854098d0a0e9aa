//! Inputs, and attention from candle's own matmul and softmax, in f32 on the CPU.

use candle_core::{D, DType, Device, Result, Shape, Tensor};

pub const SCALE: f32 = 0.2;
pub const SLOPES: [f32; 4] = [0.5, 0.2, 0.05, 0.0];

/// Normal numbers, made on the CPU.
pub fn noise(shape: impl Into<Shape>, dtype: DType, seed: u64, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    let numbers = ferroflash::random::normal::<f32>(shape.elem_count(), seed);
    Tensor::from_vec(numbers, shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
}

/// A list that does not start where its storage does.
pub fn shifted<T: candle_core::WithDType>(numbers: &[T], device: &Device) -> Result<Tensor> {
    Tensor::new([&[T::from_f64(77.0)], numbers].concat(), device)?.narrow(0, 1, numbers.len())
}

#[derive(Clone, Copy, Default)]
pub struct Scores {
    pub left: Option<usize>,
    pub right: Option<usize>,
    pub has_alibi: bool,
    pub softcap: Option<f32>,
    /// Ranges of positions that all see each other.
    pub prefixes: [[i32; 2]; 2],
}

impl Scores {
    pub const CAUSAL: Self =
        Self { left: None, right: Some(0), has_alibi: false, softcap: None, prefixes: [[0; 2]; 2] };
    pub const WINDOW: Self = Self { left: Some(9), right: Some(2), ..Self::CAUSAL };

    pub fn alibi(self) -> Self {
        Self { has_alibi: true, ..self }
    }

    pub fn softcap(self, softcap: f32) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// The mask and ALiBi, as (heads, queries, keys).
    fn bias(self, heads: usize, queries: usize, keys: usize) -> Result<Tensor> {
        let bias = (0..heads * queries * keys).map(|index| {
            let (head, position, key) = (index / keys / queries, index / keys % queries + keys - queries, index % keys);
            let is_early = self.left.is_some_and(|left| key + left < position);
            let holds_both =
                |&[start, end]: &[i32; 2]| [position, key].iter().all(|&n| (start..end).contains(&(n as i32)));
            let is_outside = is_early || self.right.is_some_and(|right| key > position + right);
            if is_outside && !self.prefixes.iter().any(holds_both) {
                f32::NEG_INFINITY
            } else if self.has_alibi {
                -SLOPES[head] * position.abs_diff(key) as f32
            } else {
                0.0
            }
        });
        Tensor::from_iter(bias, &Device::Cpu)?.reshape((heads, queries, keys))
    }

    /// Checks one sequence. Each tensor is (tokens, heads, dim), and there are at least as many keys as queries.
    pub fn check(self, [q, k, v]: [Tensor; 3], out: Tensor) -> Result<()> {
        assert_eq!(out.dtype(), q.dtype());
        let roundoff = if q.dtype() == DType::F16 { 0.5f32.powi(11) } else { 0.5f32.powi(8) };
        let (queries, heads, _) = q.dims3()?;
        let [q, k, v, out] = [q, k, v, out].map(|tensor| {
            let by_head = tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.transpose(0, 1)?.contiguous()?;
            let group = heads / by_head.dim(0)?;
            let sources = Tensor::from_iter((0..heads).map(|head| (head / group) as u32), &Device::Cpu)?;
            by_head.index_select(&sources, 0)
        });
        let mut scores = (q?.matmul(&k?.t()?)? * f64::from(SCALE))?;
        if let Some(cap) = self.softcap.map(f64::from) {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let bias = self.bias(heads, queries, scores.dim(2)?)?;
        let expected = candle_nn::ops::softmax(&(scores + bias)?, D::Minus1)?.matmul(&v?)?;

        let tolerance = 3.0 * roundoff * expected.abs()?.max_all()?.to_scalar::<f32>()?;
        let errors = (out? - expected)?.abs()?.flatten_all()?.to_vec1::<f32>()?;
        let worst = errors.into_iter().max_by(f32::total_cmp).expect("the sequence is not empty");
        assert!(worst <= tolerance, "the error is {worst}; the tolerance is {tolerance}");
        Ok(())
    }
}
