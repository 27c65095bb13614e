//! Job connections, and the client for the extended query protocol that they use.

mod backend_process;
mod login_state;
mod reset;
mod session;
mod wire_client;

pub(super) use login_state::LoginState;
pub use reset::build_node_connection_filter;
pub use session::JobConnection;
pub use wire_client::{Notice, Reply};
