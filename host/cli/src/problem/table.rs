//! A small array on the host.

#[derive(Clone)]
pub struct Table<T = f32> {
    pub shape: Vec<usize>,
    pub values: Vec<T>,
}

impl<T> Table<T> {
    pub fn list(values: Vec<T>) -> Self {
        Self { shape: vec![values.len()], values }
    }
}
