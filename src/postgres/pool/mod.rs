//! Connection pools: for the daemon's own queries, for jobs, and the keyed pool that the job and client pools share.

mod budget;
pub mod internal;
pub mod job_connections;
mod keyed;

pub use budget::InternalPools;
pub use keyed::KeyedPool;
