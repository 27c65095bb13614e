//! Map/reduce: docs/map-reduce.md.

pub mod examples;
pub mod maps;
pub mod slices;
pub mod trees;
