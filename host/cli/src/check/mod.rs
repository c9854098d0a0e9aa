//! Holds results to the accuracy rule.

pub mod backward;
pub mod forward;

pub use backward::GradientAnswers;
pub use forward::Answers;
